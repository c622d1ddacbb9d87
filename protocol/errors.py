"""Why something failed and why a turn stopped: the table of error codes, and the errors that carry them.

docs/errors.md says what each code means.
"""

from typing import Any, Literal, NamedTuple, Self

from msgspec import Struct
from msgspec.structs import replace

from turnward.protocol.plain import PlainData

Outcome = Literal["completed", "cancelled", "guarded", "no_progress", "timed_out", "over_budget", "failed"]
Blame = Literal["caller", "operator", "server", "model", "turnward"]
Retry = Literal["automatic", "now", "later", "never"]
"""Whether the same request can succeed: we retry it ourselves, the caller may at once, nothing of
its kind will work for a while, or it must be changed first."""


class Consequences(NamedTuple):
    """What follows from an error's code: its blame, whether to retry, its HTTP status and its outcome."""

    blame: Blame
    retry: Retry
    status: int
    outcome: Outcome = "failed"


_TABLE = {
    Consequences(
        "caller", "never", 400
    ): """bad_criteria bad_input bad_message bad_request bad_setting bad_tool
        cannot_resume context_overflow duplicate_turn no_parent_turn superseded too_deep unknown_provider
        unknown_turn unsupported upstream_error""",
    Consequences("caller", "never", 401): "refused unauthorized",
    Consequences("caller", "never", 403): "forbidden foreign_host foreign_origin run_ended",
    Consequences("caller", "never", 404): "not_found",
    Consequences("caller", "never", 413): "too_large",
    Consequences("caller", "now", 408): "lagged slow_handshake stalled",
    Consequences("caller", "now", 409): "not_applied session_busy",
    Consequences("caller", "later", 429): "quota_exceeded",
    Consequences("caller", "now", 502): "provider_failed tool_failed",
    Consequences("caller", "now", 504, "timed_out"): "deadline timeout",
    Consequences("caller", "never", 200, "over_budget"): "over_budget",
    Consequences(
        "caller", "never", 499, "cancelled"
    ): "cancelled disconnected not_resumed replaced settled straggler",
    Consequences(
        "operator", "later", 503
    ): """cannot_connect cannot_copy cannot_listen local_model missing_extra
        no_engine no_model no_token store_failed""",
    Consequences("operator", "never", 400): "no_price",
    Consequences("operator", "later", 400): "session_stopped",
    Consequences("operator", "never", 500): "check_cannot_run",
    Consequences("server", "automatic", 429): "rate_limited",
    Consequences("server", "automatic", 502): "upstream_unavailable",
    Consequences("server", "now", 502): "bad_response",
    Consequences("server", "later", 502): "breaker_open out_of_credit upstream_unauthorized",
    Consequences("model", "now", 502): """ambiguous bad_finish bad_output checks_failed
        cut_tool_call
        empty_candidate low_mass no_answer no_choice no_letter official_engine truncated verifier_loop""",
    Consequences("model", "never", 502): "model_refused no_logprobs unseen_input",
    Consequences("model", "now", 200, "guarded"): "guarded",
    Consequences("model", "never", 400): "no_summary",
    Consequences("model", "now", 200, "no_progress"): "no_progress",
    Consequences("turnward", "now", 500): "actor_crashed internal node_lost",
    Consequences("turnward", "later", 500): "actor_stopped",
    Consequences("turnward", "later", 503): "busy",
    Consequences("turnward", "later", 503, "cancelled"): "shutdown",
}
CODES = {code: consequences for consequences, codes in _TABLE.items() for code in codes.split()}


def consequences_of(code: str) -> Consequences:
    """A user's own tool or transport may raise a code that we do not know."""
    return CODES.get(code, CODES["tool_failed"])


def encodable(text: str) -> str:
    """Text from Python, such as a file's name, may hold lone surrogates, which no message can."""
    return text.encode(errors="replace").decode()


class Failure(Struct, PlainData, frozen=True, omit_defaults=True):
    """Why something failed.

    `code` is for programs and `message` for people.
    """

    code: str
    message: str
    status: int | None = None
    """The HTTP status that a model's server answered with."""
    body: str | None = None
    """That server's own error. Only the proxy passes it on."""
    retry_after: float | None = None
    """Seconds after which asking again may help."""
    headers: tuple[tuple[str, str], ...] = ()
    """That server's headers about its limits. Only the proxy passes them on."""
    api: str | None = None
    """The format that `body` is in."""
    candidate: int | None = None
    """The candidate that `message` names, for a client that would say it in its own words."""
    of_the_verifier: bool = False
    """It was a request to the verifier that failed, and not one to the model."""

    @property
    def consequences(self) -> Consequences:
        """Whose fault it is, and whether asking again can help."""
        return consequences_of(self.code)

    @property
    def wait(self) -> float | None:
        """Seconds after which to ask again."""
        return 1 if self.retry_after is None and self.code == "busy" else self.retry_after

    def brief(self) -> "Failure":
        """The failure without the server's body and headers, which only the proxy passes on."""
        return replace(self, message=encodable(self.message), body=None, headers=(), api=None)


class TurnwardError(Exception):
    """An expected failure, with a `code`. Raised inside an actor it is a reply, not a crash.

    As with `OSError`, making one gives the subclass that fits its code. So it can be caught by whose fault it
    is.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        kind: type[Any] = cls
        code = args[0] if args else kwargs.get("code")
        if cls is TurnwardError and isinstance(code, str):
            kind = _ERROR_OF_BLAME[consequences_of(code).blame]
        error: Self = super().__new__(kind, *args)
        return error

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.failure = Failure(code, message)

    @classmethod
    def of(cls, failure: Failure) -> Self:
        """The error that raises this failure."""
        error = cls(failure.code, failure.message)
        error.failure = failure
        return error

    @property
    def code(self) -> str:
        """What went wrong, as a word that programs can rely on."""
        return self.failure.code

    def __str__(self) -> str:
        return self.failure.message


class CallerError(TurnwardError):
    """The request is at fault: its input, its options, its token, its tools, or a limit that it set."""


class OperatorError(TurnwardError):
    """The set-up is at fault, as when no model is configured or the store cannot be used."""


class ServerError(TurnwardError):
    """The model's server is at fault: it is down, refuses our key, or limits our rate."""


class ModelError(TurnwardError):
    """What the model wrote is at fault: it looped, refused, or gave nothing that can be used."""


class InternalError(TurnwardError):
    """turnward itself cannot do it now: it is busy, it is shutting down, or a part of it has crashed."""


_ERROR_OF_BLAME: dict[Blame, type[TurnwardError]] = {
    "caller": CallerError,
    "operator": OperatorError,
    "server": ServerError,
    "model": ModelError,
    "turnward": InternalError,
}


class FatalToolError(Exception):
    """Raised by a tool, it fails the whole turn. Any other exception is only told to the model."""


class Stop(Struct, frozen=True):
    """Why a turn stopped. It is written once, and the first reason wins."""

    outcome: Outcome
    error: Failure | None = None

    @property
    def code(self) -> str:
        return self.error.code if self.error else self.outcome

    @classmethod
    def of(cls, failure: Failure) -> "Stop":
        return cls(failure.consequences.outcome, failure)
