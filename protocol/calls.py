"""The messages that actors answer."""

from typing import Literal

from msgspec import Struct

from turnward.protocol.ask import Ask
from turnward.protocol.chat import ChatRequest, Completion, Stream
from turnward.protocol.records import HitRecord, Reading, SessionState
from turnward.protocol.results import Criterion, Curve, Rubric, Verdict
from turnward.protocol.settings import GuardSettings, Patch, TrackSettings, VerifierSettings, VerifySettings


class Generate(Ask[Completion]):
    request: ChatRequest
    guard_overrides: Patch
    irrevocable: bool = False
    """The owner cannot take answer text back, so a retry is possible only before there is any."""


class Arm(Ask[GuardSettings]):
    """Which settings should the next step of this session be watched with?"""

    session: str
    overrides: Patch


class Report(Ask[None]):
    session: str
    readings: dict[Stream, Reading]


class Monitor(Ask[None]):
    session: str
    watched: bool


class ListSessions(Ask[list[SessionState]]):
    """The `most` that were last active, and those in `also`."""

    most: int
    also: list[str]


class Record(Ask[None]):
    hit: HitRecord


class ListHits(Ask[list[HitRecord]]):
    pass


class Acknowledge(Ask[int]):
    """Answered with how many hits it changed. No `ids` means all."""

    ids: list[str] | None


class Clear(Ask[int]):
    ids: list[str] | None


class Case(Struct, kw_only=True):
    """What all the judgements of one operation share. `verifier` has its route filled in."""

    problem: str
    context: str
    rubric: Rubric
    verifier: VerifierSettings
    idle_timeout_ms: int
    dry_run: bool = False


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


class Judge(Ask[Judgement], kw_only=True):
    case: Case
    mode: Mode
    slots: list[str]
    criteria: list[Criterion]
    repeat: int = 0


class Choose(Ask[Verdict]):
    """A `None` among the candidates keeps the place of one that was dropped."""

    case: Case
    candidates: list[str | None]
    options: VerifySettings


class Assess(Ask[Curve]):
    """Score `checkpoints`. The advice also weighs the `earlier` scores of the same task."""

    case: Case
    steps: list[str]
    checkpoints: list[int]
    earlier: list[float | None]
    settings: TrackSettings
    n_evaluations: int = 1
    candidate: int | None = None
