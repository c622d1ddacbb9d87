"""The messages that the six actors answer, and their replies. Each is encoded as it crosses a mailbox."""

from enum import IntEnum
from typing import Literal, NamedTuple

from msgspec import Struct

from turnward.protocol.answers import FinalAnswer
from turnward.protocol.codec import Ask, ByRef
from turnward.protocol.conversation import Foreign, Image, ModelRequest, Stream
from turnward.protocol.draft import Draft
from turnward.protocol.errors import Failure, Stop
from turnward.protocol.records import Finding, HitRecord, Reading, SessionState
from turnward.protocol.results import Criterion, Curve, Rubric, StopReason, Verdict
from turnward.protocol.settings import (
    Patch,
    Settings,
    Target,
    TrackSettings,
    VerifierSettings,
    VerifySettings,
)
from turnward.protocol.tenancy import OPERATOR, Grant, SessionKey


class Deadlines(Struct, frozen=True, kw_only=True):
    """How long one completion may take, and how often it may be retried."""

    timeout_ms: int | None
    idle_timeout_ms: int
    first_delta_timeout_ms: int
    call_timeout_ms: int
    """How long a tool call may stay open with nothing but keep-alives."""
    retries: int

    @classmethod
    def of(cls, settings: Settings, timeout_ms: int | None, retries: int) -> "Deadlines":
        return cls(
            timeout_ms=timeout_ms,
            idle_timeout_ms=settings.idle_timeout_ms,
            first_delta_timeout_ms=settings.first_delta_timeout_ms or 5 * settings.idle_timeout_ms,
            call_timeout_ms=settings.first_delta_timeout_ms or 25 * settings.idle_timeout_ms,
            retries=retries,
        )


class Outgoing(NamedTuple):
    """All that goes into the body of a completion: the request, and its servers with their own `params`."""

    request: ModelRequest
    targets: list[Target]


class Generate(Ask[None], kw_only=True):
    """To the Generator: stream one reply into `draft`, which has been armed."""

    outgoing: ByRef[Outgoing]
    deadlines: Deadlines
    draft: ByRef[Draft]


class Arm(Ask[None]):
    """To StreamGuard: set the `guard` of the draft's next stream, and keep it current while that runs."""

    session: SessionKey
    overrides: Patch
    draft: ByRef[Draft]


class StepsSoFar(Struct, frozen=True):
    """What an agent's steps so far say."""

    repeats_wanted: int = 0
    """How many times the person asked for one thing to be done."""
    loop: Finding | None = None
    found_before: int = 0
    """How often that could have been found in the last few steps. That is how often the agent was told."""


class Follow(Ask[StepsSoFar]):
    """To StreamGuard: arm the draft, add the request's new steps to its agent's, and judge them."""

    session: SessionKey
    overrides: Patch
    request: ByRef[ModelRequest]
    draft: ByRef[Draft]


class Replied(Ask[None]):
    """To StreamGuard: the draft now has the whole reply to the request that was followed."""

    request: ByRef[ModelRequest]
    draft: ByRef[Draft]


class Reconsider(Ask[None]):
    """To StreamGuard: the guard's settings, or the choice of sessions, may have changed."""


class Report(Ask[None]):
    """To StreamGuard: how close each of a session's streams is to a hit."""

    session: SessionKey
    readings: dict[Stream, Reading]


class Monitor(Ask[None]):
    """To StreamGuard: watch this session, or stop watching it."""

    session: SessionKey
    watched: bool


class Forget(Ask[None]):
    """To StreamGuard: drop the readings, the steps and the choices of this tenant's sessions."""

    tenant: str


class ListSessions(Ask[list[SessionState]]):
    """To StreamGuard: the `most` sessions that were last active, and those in `also`."""

    most: int
    also: list[SessionKey]


class Record(Ask[None]):
    """To Alarm: keep this hit."""

    hit: HitRecord


class NoteRecoveries(Ask[None]):
    """To Alarm: by the id of each retried hit of a turn that has ended, whether its reply recovered."""

    recovered: dict[str, bool]


class ListHits(Ask[list[HitRecord]]):
    """To Alarm: the hits that the grant covers, oldest first."""

    grant: Grant = OPERATOR


class Acknowledge(Ask[int]):
    """To Alarm: mark these hits as seen, or all if `ids` is None. It answers how many were not yet."""

    ids: list[str] | None
    grant: Grant = OPERATOR


class Clear(Ask[int]):
    """To Alarm: delete these hits, or all if `ids` is None. It answers how many there were."""

    ids: list[str] | None
    grant: Grant = OPERATOR


class Case(Struct, kw_only=True):
    """What all the judgements of one operation share."""

    problem: str
    context: str
    rubric: Rubric
    verifier: VerifierSettings
    targets: list[Target]
    """Empty if no judgement will be bought."""
    deadlines: Deadlines
    attachments: list[Image | Foreign] = []


Mode = Literal["grade", "duel", "pick", "progress"]
"""How a judgement is made: from logprobs, by sampled letters, by naming the best, or of an agent's steps."""


class Judgement(Struct, kw_only=True):
    """What the verifier said in one request."""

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
    """To the Grader: buy one judgement of the texts in `slots`."""

    case: ByRef[Case]
    mode: Mode
    slots: ByRef[list[str]]
    criteria: list[Criterion]
    repeat: int = 0


class Standing(IntEnum):
    """A candidate of a lower standing cannot win, whatever a judge or a vote would say."""

    NO_TEXT = 0
    CUT_SHORT = 1
    FAILED_A_CHECK = 2
    UNCHECKED = 3
    SOUND = 4


class Entrant(Struct, kw_only=True):
    """A candidate as the Selector sees it: its text, and what the checks and the verifier made of it."""

    state: Literal["running", "late", "over"] = "over"
    """`late` is a vote's sample that still runs, but is no longer waited for."""
    body: ByRef[str] | None = None
    """Its text. None unless it came through."""
    whole: bool = True
    """False if the output limit cut it."""
    stop: Stop | None = None
    """Why it did not come through."""
    answer: FinalAnswer | None = None
    """Its vote. With none, it abstains."""
    doubt: str = ""
    """What went wrong as its answer was found or compared."""
    passed: bool | None = None
    """Whether it passed the checks. None if none was run."""
    vouched_for: bool = False
    """It passed a check of its content, and not only of its shape, so it counts as verified."""
    fault: str = ""
    """What the check that it failed said."""
    unchecked: Failure | None = None
    """Why a check could not be run on it. That says nothing of the candidate, and ends the drawing."""
    grade: Verdict | None = None
    """Its own verdict, if it was judged as it arrived."""
    placeholder: bool = False
    """It is a dry run's, where a real one might have been turned down. So the drawing goes on."""

    @property
    def text(self) -> str | None:
        return self.body.value if self.body else None

    @property
    def standing(self) -> Standing:
        if self.body is None:
            return Standing.NO_TEXT
        if not self.whole:
            return Standing.CUT_SHORT
        if self.passed is False:
            return Standing.FAILED_A_CHECK
        return Standing.UNCHECKED if self.unchecked else Standing.SOUND

    @property
    def sound(self) -> bool:
        """Nothing but a judge or a vote can tell against it: it is whole, and failed no check."""
        return self.standing is Standing.SOUND

    @property
    def score(self) -> float | None:
        return self.grade.score if self.grade else None

    @property
    def review(self) -> str:
        """What the verifier or a check said of it. Empty if neither did."""
        if self.grade and self.score is not None:
            return f"It scored {self.score:.2f} of 1. {self.grade.reason}"
        return self.fault


class Decision(Struct):
    """The Selector's word on a drawing: how many more candidates to `draw`, or why it has `stopped`."""

    draw: int = 0
    stopped: StopReason | None = None
    grades: dict[int, Verdict] = {}
    """By candidate, the grades that were bought for this decision."""


class Consider(Ask[Decision]):
    """To the Selector: grade the candidates that have arrived, and say whether more are needed."""

    case: ByRef[Case]
    entrants: list[Entrant]
    options: VerifySettings
    at_once: int | None = None
    """How many candidates to keep running. By default the options decide."""


class Choose(Ask[Verdict]):
    """To the Selector: pick the winner. The verdict comes without the texts, which the caller has."""

    case: ByRef[Case]
    entrants: list[Entrant]
    options: VerifySettings


class Assessment(Struct):
    """The Tracker's scores, and its advice."""

    curve: Curve
    give_up: Failure | None = None
    """Why a turn under the stop-loss must end now."""


class Assess(Ask[Assessment]):
    """To the Tracker: score `checkpoints`. The advice also weighs the `earlier` scores of the same task."""

    case: ByRef[Case]
    steps: ByRef[list[str]]
    checkpoints: list[int]
    earlier: list[float | None]
    settings: TrackSettings
    n_evaluations: int = 1
    candidate: int | None = None
