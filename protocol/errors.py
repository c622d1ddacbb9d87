"""Why something failed, and why a turn stopped."""

from typing import Self

from msgspec import Struct

from turnward.protocol.codes import Consequences, Outcome, consequences_of


class Failure(Struct, frozen=True, omit_defaults=True):
    """`code` is for programs and `message` for people. The rest is what an upstream answered."""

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
        return consequences_of(self.code)

    @property
    def wait(self) -> float | None:
        """Seconds after which to ask again."""
        return 1 if self.retry_after is None and self.code == "busy" else self.retry_after

    def brief(self) -> "Failure":
        """Without the upstream's body and headers, which only the proxy passes on."""
        return Failure(self.code, self.message, self.status, retry_after=self.retry_after)


class TurnwardError(Exception):
    """An expected failure. Raised inside an actor it is a reply, not a crash."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.failure = Failure(code, message)

    @classmethod
    def of(cls, failure: Failure) -> Self:
        error = cls(failure.code, failure.message)
        error.failure = failure
        return error

    @property
    def code(self) -> str:
        return self.failure.code

    def __str__(self) -> str:
        return self.failure.message


class FatalToolError(Exception):
    """Raised by a tool, it fails the whole turn. Any other exception is only told to the model."""


class Stop(Struct, frozen=True):
    outcome: Outcome
    error: Failure | None = None

    @property
    def code(self) -> str:
        return self.error.code if self.error else self.outcome

    @classmethod
    def of(cls, failure: Failure) -> "Stop":
        return cls(failure.consequences.outcome, failure)
