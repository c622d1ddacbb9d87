"""Every error code, and what follows from it. docs/errors.md says what each one means."""

from typing import Literal, NamedTuple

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
    Consequences("caller", "never", 403): "forbidden foreign_host foreign_origin",
    Consequences("caller", "never", 404): "not_found",
    Consequences("caller", "never", 413): "too_large",
    Consequences("caller", "now", 408): "lagged slow_handshake stalled",
    Consequences("caller", "now", 409): "session_busy",
    Consequences("caller", "later", 429): "quota_exceeded",
    Consequences("caller", "now", 502): "provider_failed tool_failed",
    Consequences("caller", "now", 504, "timed_out"): "deadline timeout",
    Consequences("caller", "never", 200, "over_budget"): "over_budget",
    Consequences(
        "caller", "never", 499, "cancelled"
    ): "cancelled disconnected not_resumed replaced settled straggler",
    Consequences(
        "operator", "later", 503
    ): """cannot_connect cannot_listen local_model missing_extra no_engine
        no_model no_token store_failed""",
    Consequences("server", "automatic", 429): "rate_limited",
    Consequences("server", "automatic", 502): "upstream_unavailable",
    Consequences("server", "now", 502): "bad_response",
    Consequences("server", "later", 502): "breaker_open out_of_credit upstream_unauthorized",
    Consequences("model", "now", 502): """ambiguous bad_finish bad_output checks_failed
        cut_tool_call
        empty_candidate low_mass no_answer no_choice no_letter official_engine truncated verifier_loop""",
    Consequences("model", "never", 502): "model_refused no_logprobs unseen_input",
    Consequences("model", "now", 200, "guarded"): "guarded",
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
