"""What is asked of a run, and the record that it leaves."""

from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from turnward.protocol.records import HitRecord
from turnward.protocol.results import Spend, Usage

RunOutcome = Literal[
    "finished", "stuck", "over_budget", "checks_failed", "unguarded", "not_applied", "cancelled"
]
AttemptOutcome = Literal[
    "finished", "stuck", "over_budget", "checks_failed", "unguarded", "failed", "cancelled"
]
AttemptState = Literal["copying", "setting up", "running", "checking", "over"]
PriceSource = Literal["settings", "server", "table"]
FAILING_STATUS: dict[RunOutcome, int] = {
    "stuck": 81,
    "over_budget": 82,
    "checks_failed": 83,
    "unguarded": 84,
    "not_applied": 85,
}
"""The exit status of each outcome, where it fails the run."""
FORMAT = 1
_SHOWN_FILES = 5
Moment = Annotated[float, Meta(ge=0, le=1e11)]
"""Seconds since 1970, of a day that a calendar has."""


class RunLimits(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a whole run may use. None is no limit."""

    cost: float | None = None
    tokens: int | None = None
    requests: int | None = None
    seconds: float | None = None
    stops: int | None = None
    """Replies that the guard stops for good."""

    @property
    def bound_spending(self) -> bool:
        return bool(self.cost or self.tokens or self.requests)


class ModelSpend(Spend):
    """What a run spent on one model."""

    priced_by: PriceSource | None = None
    """Where the latest price came from. None if the model has none."""


class CheckResult(Struct, kw_only=True):
    """One check of a run."""

    command: str
    passed: bool
    exit_status: int | None
    """None if it was stopped, or could not start."""
    seconds: float
    output: str
    """The end of its standard output and standard error."""

    @property
    def ending(self) -> str:
        if self.passed:
            return "passed"
        return "did not finish" if self.exit_status is None else f"failed with status {self.exit_status}"


class AttemptRecord(Struct, kw_only=True):
    """One attempt of a run. Its patch and its output are files beside the run's record."""

    outcome: AttemptOutcome | None = None
    """None while it runs."""
    state: AttemptState = "copying"
    reason: str = ""
    passed: bool | None = None
    """Whether it passed the checks. None if there are none, or it did not get through them."""
    score: float | None = None
    shortened: bool = False
    """The verifier was shown only a part of it."""
    started: Moment
    ended: Moment | None = None
    command_status: int | None = None
    turns: int = 0
    usage: Usage = field(default_factory=Usage)
    patch: str | None = None
    """The path of a file, which is empty if nothing was changed. None if the command never ran."""
    diffstat: str = ""
    restored: list[str] = []
    """Protected files that it had changed. This list and the next three have only the first few."""
    left_out: list[str] = []
    """What it wrote that is not in its patch, since git ignores it or the set-up made it."""
    stashed: list[str] = []
    """Files whose uncommitted work it left in a stash. Its patch leaves that work alone."""
    undone: list[str] = []
    """Files whose uncommitted work its patch removes."""
    stdout: str | None = None
    stderr: str | None = None
    setup: list[CheckResult] = []
    checks: list[CheckResult] = []


class RunRecord(Struct, kw_only=True):
    """All that is kept of a run. It holds no prompt, reply or key, but for the text that a loop repeated."""

    format: int = FORMAT
    id: str
    name: str
    program: str
    folder: str
    started: Moment
    updated: Moment
    ended: Moment | None = None
    kept_until: float
    outcome: RunOutcome | None = None
    """None while it runs."""
    reason: str = ""
    exit_status: int | None = None
    command_status: int | None = None
    limits: RunLimits = field(default_factory=RunLimits)
    requests: int = 0
    """Sent to models, with retries and judgements."""
    turns: int = 0
    """The command's own requests for a reply."""
    unsent: int = 0
    """Those that the run's end kept from the model."""
    errors: dict[str, int] = {}
    """How many of those failed, by the error's code."""
    stops: int = 0
    """Turns that the guard stopped for good."""
    usage: Usage = field(default_factory=Usage)
    currency: str
    models: dict[str, ModelSpend] = {}
    told_to_finish: bool = False
    """The model was told that a limit was near, so its work may be cut short."""
    guarded: bool = True
    """False if the guard was off at the start."""
    loops: dict[str, int] = {}
    """How many hits each rule had."""
    hits: list[HitRecord] = []
    """The latest, oldest first."""
    checks: list[CheckResult] = []
    warnings: list[str] = []
    attempts: list[AttemptRecord] = []
    """Those that were begun."""
    repository: str | None = None
    """The top folder of the work tree that they were made for."""
    winner: int | None = None
    verdict: str = ""
    """Why it won."""
    verified: bool = False
    """The winner scored at least 0.8, or passed a check and no judge scored it too low."""
    applied: bool = False

    @property
    def seconds(self) -> float:
        return (self.ended or self.updated) - self.started


def duration(seconds: float) -> str:
    """Such as `0.5s`, `12s`, `3m 20s` or `2h`."""
    if seconds < 59.5:
        return f"{seconds:.2g}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return " ".join(f"{count}{unit}" for count, unit in [(hours, "h"), (minutes, "m"), (rest, "s")] if count)


def first_few(paths: Sequence[str]) -> str:
    """Such as `a, b`, or five names and `and more`."""
    return ", ".join(paths[:_SHOWN_FILES]) + (", and more" if len(paths) > _SHOWN_FILES else "")
