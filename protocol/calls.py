"""The messages that actors answer."""

from typing import Literal

from msgspec import Struct

from turnward.protocol.asking import Ask, ByRef
from turnward.protocol.conversation import Foreign, Image, ModelRequest, Stream
from turnward.protocol.draft import Draft
from turnward.protocol.errors import Stop
from turnward.protocol.records import HitRecord, Reading, SessionState
from turnward.protocol.results import Criterion, Curve, Rubric, StopReason, Verdict
from turnward.protocol.settings import (
    GuardSettings,
    Patch,
    Settings,
    Target,
    TrackSettings,
    VerifierSettings,
    VerifySettings,
)
from turnward.protocol.tenancy import OPERATOR, Grant, SessionKey


class Posting:
    """The guard's settings for one stream. StreamGuard keeps them current for as long as it is held."""

    def __init__(self, session: SessionKey, overrides: Patch, settings: GuardSettings) -> None:
        self.session, self.overrides, self.settings = session, overrides, settings


class Deadlines(Struct, frozen=True, kw_only=True):
    timeout_ms: int | None
    idle_timeout_ms: int
    first_delta_timeout_ms: int
    retries: int

    @classmethod
    def of(cls, settings: Settings, timeout_ms: int | None, retries: int) -> "Deadlines":
        idle, first = settings.idle_timeout_ms, settings.first_delta_timeout_ms
        return cls(
            timeout_ms=timeout_ms,
            idle_timeout_ms=idle,
            first_delta_timeout_ms=first or 5 * idle,
            retries=retries,
        )


class Generate(Ask[None], kw_only=True):
    """The reply is written into `draft`, so that the caller has what there was even after a stop."""

    route: ByRef[list[Target]]
    request: ByRef[ModelRequest]
    deadlines: Deadlines
    guard: ByRef[Posting]
    draft: ByRef[Draft]


class Arm(Ask[ByRef[Posting]]):
    """How is the next stream of this session to be watched?"""

    session: SessionKey
    overrides: Patch


class Reconsider(Ask[None]):
    """The guard's settings, or the choice of sessions, may have changed."""


class Report(Ask[None]):
    session: SessionKey
    readings: dict[Stream, Reading]


class Monitor(Ask[None]):
    session: SessionKey
    watched: bool


class ListSessions(Ask[list[SessionState]]):
    """The `most` that were last active, and those in `also`."""

    most: int
    also: list[SessionKey]


class Record(Ask[None]):
    hit: HitRecord


class ListHits(Ask[list[HitRecord]]):
    grant: Grant = OPERATOR


class Acknowledge(Ask[int]):
    """Answered with how many hits it changed. No `ids` means all."""

    ids: list[str] | None
    grant: Grant = OPERATOR


class Clear(Ask[int]):
    ids: list[str] | None
    grant: Grant = OPERATOR


class Case(Struct, kw_only=True):
    """What all the judgements of one operation share."""

    problem: str
    context: str
    rubric: Rubric
    verifier: VerifierSettings
    route: list[Target]
    """Empty if no judgement will be bought."""
    deadlines: Deadlines
    attachments: list[Image | Foreign] = []


Mode = Literal["grade", "duel", "pick", "progress"]


class Judgement(Struct, kw_only=True):
    scores: list[float | None]
    """One for each slot. A `pick` scores only the slot it chose."""
    reasons: list[str]
    masses: list[float] = []
    one_hot: int = 0
    sampled: bool = False
    """Logprobs were wanted and missing, so the scores are the sampled letters."""
    cached: bool = False
    blind: bool = False
    """The question has an image or a file that the verifier did not see."""


class Judge(Ask[Judgement], kw_only=True):
    case: ByRef[Case]
    mode: Mode
    slots: ByRef[list[str]]
    criteria: list[Criterion]
    repeat: int = 0


class Standings:
    """The verdict so far. The caller holds it, so that a deadline does not lose what was paid for."""

    verdict: Verdict | None = None


class Entrant(Struct, kw_only=True):
    """A candidate, as the Selector sees it."""

    state: Literal["running", "late", "over"] = "over"
    text: str | None = None
    """None unless it came through."""
    whole: bool = True
    stop: Stop | None = None
    """Why it did not."""
    answer: str | None = None
    """Its vote."""
    passed: bool | None = None
    vouched_for: bool = False
    """It passed a check of more than its shape."""
    fault: str = ""
    grade: Verdict | None = None
    """Its own, if it was judged as it arrived."""
    placeholder: bool = False
    """It is a dry run's, where a real one might have been turned down. So the drawing goes on."""

    @property
    def standing(self) -> int:
        """One of a lower standing cannot win, whatever a judge or a vote would say."""
        if self.text is None:
            return 0
        return 1 if not self.whole else 2 if self.passed is False else 3

    @property
    def sound(self) -> bool:
        return self.standing == 3

    @property
    def score(self) -> float | None:
        return self.grade.score if self.grade else None


class Decision(Struct):
    draw: int = 0
    stopped: StopReason | None = None


class Consider(Ask[Decision]):
    """Some have arrived. Are more needed?"""

    case: ByRef[Case]
    entrants: ByRef[list[Entrant]]
    options: VerifySettings


class Choose(Ask[None]):
    case: ByRef[Case]
    entrants: ByRef[list[Entrant]]
    options: VerifySettings
    standings: ByRef[Standings]


class Assess(Ask[Curve]):
    """Score `checkpoints`. The advice also weighs the `earlier` scores of the same task."""

    case: ByRef[Case]
    steps: ByRef[list[str]]
    checkpoints: list[int]
    earlier: list[float | None]
    settings: TrackSettings
    n_evaluations: int = 1
    candidate: int | None = None
