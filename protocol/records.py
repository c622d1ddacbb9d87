"""What the runtime remembers and reports about its turns."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from turnward.protocol.conversation import Stream
from turnward.protocol.errors import Failure, Outcome
from turnward.protocol.message import Message
from turnward.protocol.plain import PlainData
from turnward.protocol.results import Spend, Usage
from turnward.protocol.tenancy import SessionKey, TurnKey

SpanKind = Literal["turn", "candidate", "attempt", "judgement", "check", "tool", "approval", "hit", "skipped"]

_ACROSS_STEPS = ("tool_cycle", "same_result")
NO_SUCH_ADDRESS = (404, 405)
"""The statuses of a server that has no such model, or no such path."""


class HitRecord(Struct, PlainData, kw_only=True):
    """A hit of the guard, as it is kept until someone acknowledges and clears it."""

    id: str
    time: float
    """Seconds since 1970."""
    session: str
    turn: str
    stream: Stream
    rule: str
    """The name of the rule that fired."""
    unit: str
    """The text that was repeated."""
    repeats: int
    """How many times it came."""
    offset: int
    """How many characters of the stream had been read when the rule fired."""
    start: int
    """Where in the stream the repetition began."""
    cancelled: bool
    """The stream was cut. False if the guard only reported."""
    candidate: int | None = None
    alarm: bool = True
    """It raises a card on the web page, until it is `acknowledged`."""
    acknowledged: bool = False
    summary: str = ""
    """In plain words, where `unit` alone does not say what was repeated."""
    tenant: str | None = None
    retried: bool = False
    """The model was told, and asked again."""
    run: str | None = None
    """The id of the run that it happened in."""
    turn_id: str | None = None
    """The id of its turn, for `/api/turns/ID`."""
    tool: str | None = None
    """The built-in tool inside which it happened. Then only that tool's own stream was cut."""
    recovered: bool | None = None
    """Of one that was `retried`, once its turn has ended: whether the reply went on to its end."""

    @property
    def is_a_stop(self) -> bool:
        """Whether it stopped a reply for good."""
        return self.cancelled and not self.retried


def not_recovered_after_all(earlier: Iterable[HitRecord], stop: HitRecord) -> list[HitRecord]:
    """The warnings that an agent got on its way to `stop`, each in a turn that had ended well."""
    if not (stop.is_a_stop and stop.rule in _ACROSS_STEPS):
        return []
    own = [
        hit for hit in earlier if (hit.tenant, hit.session, hit.run) == (stop.tenant, stop.session, stop.run)
    ]
    warnings = [stop]
    for hit in sorted(own, key=lambda hit: -hit.time):
        is_of_this_loop = warnings[-1] is stop or hit.repeats < warnings[-1].repeats
        if not (hit.recovered and hit.rule in _ACROSS_STEPS and is_of_this_loop):
            break
        warnings.append(replace(hit, recovered=False))
    return warnings[1:]


class Finding(NamedTuple):
    """What a rule found: which unit was repeated, how often, and where."""

    rule: str
    unit: str
    repeats: int
    offset: int
    """The characters read when the rule fired."""
    start: int
    """Where the repetition began: the first copy comes before it."""
    summary: str = ""
    """In plain words, where the unit alone does not say what was repeated."""


class Reading(Struct):
    """How close a stream is to a hit: `level` runs from 0 to 1, and `rule` is the closest rule."""

    chars: int
    level: float
    rule: str | None


class SessionState(Struct):
    """What the monitor shows of one session now."""

    session: str
    watched: bool
    readings: dict[Stream, Reading] = {}
    running: list[str] = []
    tenant: str | UnsetType = UNSET
    guarded: dict[str, bool] | UnsetType = UNSET
    """The running turns that have their own say in it."""
    since: float | UnsetType = UNSET
    """When the oldest of `running` began."""
    runs: list[str] | UnsetType = UNSET
    """The ids of the runs that are going on in it."""
    guard_enabled: bool | UnsetType = UNSET
    """The setting `guard.enabled` of another process, such as a run, if that is where it is running."""

    def note_run(self, run: str | None) -> None:
        if run and run not in (self.runs or ()):
            self.runs = [*(self.runs or ()), run]

    def note_running(self, turn: str, began: float | None) -> None:
        if turn not in self.running:
            self.running.append(turn)
        if began:
            self.since = min(began, self.since or began)

    @property
    def key(self) -> SessionKey:
        return SessionKey(self.tenant or None, self.session)


class Presence(Struct):
    """One process's sessions, for the monitors of the others. Each is named as `SessionKey.stored`."""

    time: float
    sessions: list[SessionState]


class StoredCancel(Struct):
    """A cancel of a turn that may be running in another process."""

    session: str
    """As `SessionKey.stored`."""
    turn: str
    time: float
    keep: int | None = None
    host: str = ""
    """The machine whose clock gave `time`."""

    @property
    def key(self) -> TurnKey:
        return TurnKey(SessionKey.from_stored(self.session), self.turn)


class SessionStop(Struct, frozen=True):
    """An operator's stop of a session, or the lifting of one. Of two, the later holds."""

    time: float
    until: float
    """The session takes no turns before then."""


class Span(Struct, omit_defaults=True):
    """A stretch of a turn's work. It holds no text."""

    kind: SpanKind
    name: str
    start: float
    id: int
    parent: int | None = None
    end: float | None = None
    error: str | None = None
    """A code."""
    spend: Spend | None = None
    facts: dict[str, str | int | float | bool | list[float]] = {}
    unlisted: int = 0
    """Spans that there was no room for."""


def with_recoveries(hits: Iterable[HitRecord], spans: Sequence[Span]) -> list[HitRecord]:
    """An ended turn's hits. A retry recovered if its candidate, its tool and the turn all ended well."""
    marks = {span.facts["id"]: span for span in spans if span.kind == "hit"}

    def ended_well(span: Span) -> bool:
        return not span.error and (span.parent is None or ended_well(spans[span.parent]))

    def settled(hit: HitRecord) -> HitRecord:
        return replace(hit, recovered=ended_well(marks.get(hit.id, spans[0])))

    return [settled(hit) if hit.retried else hit for hit in hits]


class Notice(Struct, PlainData, omit_defaults=True):
    """Something that has already happened, for observers."""

    kind: Literal["started", "ended", "hit", "reading", "changed", "restarted"]
    session: str | None = None
    turn: str | None = None
    detail: str | None = None
    """The outcome of `ended`, the rule of `hit`, or the actor of `restarted`."""
    tenant: str | None = None


class RouteHealth(Struct):
    """How the latest request to one route went."""

    name: str
    failure: Failure | None = None
    """Of its latest request."""
    time: float = 0
    """When that ended. 0 if it has been asked, and nothing has come of that yet."""
    refused: bool = False
    """The server works, but would not take that request."""


class TurnSummary(Struct, frozen=True, kw_only=True):
    """All that observers get of a turn."""

    id: str
    key: TurnKey
    kind: str
    began: float
    seconds: float
    outcome: Outcome | None
    """None while it runs."""
    error: str | None
    tags: dict[str, str]
    traceparent: str | None
    spans: list[Span]
    dry_run: bool
    billed: Usage
    """What it really spent, which in a dry run is nothing."""
    first_token_seconds: float | None
    stop_seconds: float | None
    """From a stop to its end, if it was stopped."""
    conversation: list[Message] | None = None
    """What it was asked and then its answer, only under `trace_text`."""
    warnings: list[str] = []
    run: str | None = None
    """The id of the run that it is part of."""
    hits: list[HitRecord] = []
    """Its latest. They hold the text that was repeated."""
