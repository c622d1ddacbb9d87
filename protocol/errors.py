"""Why something failed, and why a turn stopped."""

from typing import Any, Self

from msgspec import Struct

from turnward.protocol.codes import Blame, Consequences, Outcome, consequences_of


class Failure(Struct, frozen=True, omit_defaults=True):
    """Why something failed.

    `code` is for programs and `message` for people. The rest is what a server answered.
    """

    code: str
    message: str
    status: int | None = None
    body: str | None = None
    retry_after: float | None = None
    headers: tuple[tuple[str, str], ...] = ()
    api: str | None = None
    """The format that `body` is in."""

    @property
    def consequences(self) -> Consequences:
        """Whose fault it is, and whether asking again can help."""
        return consequences_of(self.code)

    @property
    def wait(self) -> float | None:
        """Seconds after which to ask again."""
        return 1 if self.retry_after is None and self.code == "busy" else self.retry_after

    def brief(self) -> "Failure":
        """Without the upstream's body and headers, which only the proxy passes on."""
        return Failure(self.code, self.message, self.status, retry_after=self.retry_after)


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
