"""Carries an agent's trail from one request to the next.

That serves two ends. A loop is seen even when the history no longer shows it: after a compaction, or with a
server that keeps the conversation. And a history that has only grown is not read again. A request that fits
nothing in memory is judged by its own history, so a restart or another process costs no more than that.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import filterfalse, takewhile
from operator import eq
from typing import NamedTuple
from weakref import WeakKeyDictionary
from zlib import crc32

from turnward.actors.guard.steps.harnesses import agent_of, is_a_summary, is_headed_as_a_summary
from turnward.actors.guard.steps.signs import is_go_on
from turnward.actors.guard.steps.stuck import DRIFT_FACTOR, LONGEST_CYCLE
from turnward.actors.guard.steps.trail import COMPARED, KEPT, Trail, identity_of, said_by
from turnward.actors.kernel.shares import FairCache
from turnward.protocol.conversation import Entry, Image, ModelRequest
from turnward.protocol.draft import Draft
from turnward.protocol.formats import (
    continued_from,
    entries_of,
    entries_within,
    opening_of,
    raw_messages,
    stored_as,
)
from turnward.protocol.formats.base import has_tools
from turnward.protocol.settings import GuardSettings
from turnward.protocol.tenancy import SessionKey

MESSAGES_A_STEP = 4
"""A call, its result, a word from the agent and a "go on"."""
_UNSETTLED = 4
"""Clients move their cache marks among the last messages, so a reading can go on from any of those."""
_CHECKED = 80
"""How many messages must be unchanged for a history to count as the same."""
MAX_READ = 2_400
"""The most messages of a new history that are read, whatever its caller's settings, since others wait."""
MAX_HISTORIES = 8
"""Of agents that nothing else tells apart."""


class _Checkpoint(NamedTuple):
    """A trail that has read the first `read` messages."""

    read: int
    trail: Trail


@dataclass(eq=False)
class _History:
    """One conversation, as its last request left it."""

    length: int
    checksums: tuple[int, ...]
    """Of its last messages."""
    checkpoints: Sequence[_Checkpoint]
    """One after each of the very last."""
    latest: Trail
    """With all of them, but for a person's words at the end: those may be a side request's."""
    size: int = field(init=False)
    """What it counts for in the memory. That must not change when `latest` does."""

    def __post_init__(self) -> None:
        before_any_new_words = [one.trail for one in self.checkpoints[:1]]
        self.size = 1 + max(len(trail.moves) for trail in (self.latest, *before_any_new_words))


class _Key(NamedTuple):
    tenant: str | None
    name: str
    """Of a session, or of a reply that its server keeps."""
    agent: int | None = None


class _Followed(NamedTuple):
    """A request whose reply is still to come."""

    trail: Trail
    history: _History
    tenant: str | None


class Memory:
    """Trails, by agent and by stored reply. The least recently used goes, of the tenant that has most."""

    def __init__(self, most_steps: int) -> None:
        self._histories: FairCache[_Key, tuple[_History, ...]] = FairCache(
            lambda key: key.tenant, most_steps, most_steps, _steps_in
        )
        self._followed: WeakKeyDictionary[Draft, _Followed] = WeakKeyDictionary()

    def follow(self, session: SessionKey, request: ModelRequest, draft: Draft) -> Trail:
        """Read what is new in a request, whose reply will go into `draft`."""
        guard = draft.guard
        opening = opening_of(request)
        stored = continued_from(request)
        key = _Key(session.tenant, stored or session.name, None if stored else _agent_of(request, opening))
        known = [one for one in self._histories.get(key) or () if one.latest.repeats == guard.repeats]
        earlier = None
        if stored and known and _length_of(request) <= _most_messages(guard):
            history, trail = _read_from(request, 0, known[0].latest)
        else:
            earlier, history, trail = _continued(request, known) or _begun(request, opening, known, guard)
        if not stored and (history.latest.moves or earlier):
            others = [one for one in known if one is not earlier]
            self._histories.put(key, (history, *others[: MAX_HISTORIES - 1]))
        self._followed[draft] = _Followed(trail, history, session.tenant)
        return trail

    def forget(self, tenant: str) -> None:
        self._histories.forget(tenant)

    def note_reply(self, request: ModelRequest, draft: Draft) -> None:
        """A reply with calls was to no side request. A reply that its server keeps will not come back."""
        if not (followed := self._followed.pop(draft, None)):
            return
        reply = draft.reply()
        if reply.calls:
            followed.history.latest = followed.trail
        if name := stored_as(request, reply):
            trail = followed.trail.copy()
            trail.add(Entry("assistant", reply.sendable))
            self._histories.discard(_Key(followed.tenant, continued_from(request) or ""))
            self._histories.put(_Key(followed.tenant, name), (_History(0, (), (), trail),))


def _steps_in(histories: tuple[_History, ...]) -> int:
    return sum(history.size for history in histories)


def _agent_of(request: ModelRequest, opening: Sequence[Entry]) -> int:
    """By its harness's headers. Without any, a sub-agent is told from its parent by its prompt and tools."""
    original = request.original
    if original and (named := agent_of(original.headers)):
        return named
    prompt = next((entry.text for entry in opening if entry.role == "system"), "")
    tools = crc32(original.fields.get("tools", b"")) if original else len(request.tools)
    return hash((re.sub(r"\d+", "", prompt[:400])[:200], tools))


class _Reading(NamedTuple):
    earlier: _History | None
    """The one that it takes the place of."""
    history: _History
    trail: Trail


def _continued(request: ModelRequest, known: list[_History]) -> _Reading | None:
    """The request as a known history that has only grown, or changed at its very end."""
    for earlier in known:
        if not 0 <= _length_of(request) - earlier.length <= _CHECKED:
            continue
        first = earlier.length - len(earlier.checksums)
        checksums = _checksums(request, slice(first, None))
        matches = map(eq, checksums, earlier.checksums)
        unchanged = first + len(list(takewhile(bool, matches)))
        checkpoints = [one for one in earlier.checkpoints if one.read <= unchanged and one.trail.has_replied]
        if checkpoints:
            return _Reading(earlier, *_read_on(request, checkpoints, checksums[-_CHECKED:]))
    return None


def _begun(
    request: ModelRequest, opening: Sequence[Entry], known: list[_History], guard: GuardSettings
) -> _Reading:
    """The request as a history that is new, or has been shortened or rewritten."""
    length = _length_of(request)
    window = 2 * COMPARED * guard.repeats
    new_trail = partial(Trail, guard.repeats, has_tools=has_tools(request))
    while length > window:
        history, trail = _read_from(request, length - window, new_trail(_asked_in(opening)))
        if window >= _most_messages(guard) or not _may_be_longer(trail):
            return _Reading(None, history, trail)
        window = min(5 * window, _most_messages(guard))
    earlier, start = _carried(request, opening, known) or (None, new_trail())
    return _Reading(earlier, *_read_from(request, 0, start))


def _carried(
    request: ModelRequest, opening: Sequence[Entry], known: list[_History]
) -> tuple[_History, Trail] | None:
    """The known history that this request is the end of, and its trail up to where the request begins."""
    replies = [entry for entry in entries_of(request) if entry.role == "assistant"] if known else []
    said = [one.words for entry in opening for one in said_by(entry) if one.source == "person"]
    said = list(filterfalse(is_go_on, said))
    has_a_summary = any(map(is_a_summary, [*opening, *replies[:1]]))
    if len(said) > 1 and is_headed_as_a_summary(said[-1]):
        has_a_summary = True
        said.pop()
    # If a person has said something new, the steps before it no longer count.
    known = [one for one in known if set(map(hash, said)) <= set(one.latest.spoken)]
    first_call = next((entry for entry in replies if entry.calls), None)
    first = first_call or next(iter(replies), None)
    identity = first and identity_of(first)
    for earlier in known:
        identities = [move.identity for move in earlier.latest.moves]
        # Without a summary, only a call with an id of its own shows that the two are one conversation.
        if identity in identities and (has_a_summary or (first_call and identities.count(identity) == 1)):
            start = earlier.latest.carried(identities.index(identity))
            return (earlier, start) if start.moves else None
    # A trail to which nobody has spoken began with that summary: it is a task, and is being run again.
    sources = [one for one in known if one.latest.spoken or _is_named(request)]
    if not (has_a_summary and sources):
        return None
    twins = [one for one in sources[1:] if one.latest.spoken == sources[0].latest.spoken]
    return (sources[0], sources[0].latest.carried()) if _is_named(request) or not twins else None


def _is_named(request: ModelRequest) -> bool:
    """Whether its harness says which agent sent it, so that no other's history can be taken for its own."""
    return bool(request.original and agent_of(request.original.headers))


def _read_from(request: ModelRequest, first: int, start: Trail) -> tuple[_History, Trail]:
    """Go on from a trail that has read the messages before `first`."""
    settled = max(first, _length_of(request) - _UNSETTLED)
    trail = start.copy()
    for entry in entries_within(request, slice(first, settled)) if settled > first else ():
        trail.add(entry)
    return _read_on(request, [_Checkpoint(settled, trail)], _checksums(request, slice(-_CHECKED, None)))


def _read_on(
    request: ModelRequest, checkpoints: list[_Checkpoint], checksums: tuple[int, ...]
) -> tuple[_History, Trail]:
    """Read from the last checkpoint to the end, and make one after each message."""
    length = _length_of(request)
    checkpoints = list(checkpoints)
    for at in range(checkpoints[-1].read, length):
        trail = checkpoints[-1].trail.copy()
        for entry in entries_within(request, slice(at, at + 1)):
            trail.add(entry)
        checkpoints.append(_Checkpoint(at + 1, trail))
    trail = checkpoints[-1].trail
    return _History(length, checksums, checkpoints[-_UNSETTLED - 1 :], trail.before_last_words()), trail


def _may_be_longer(trail: Trail) -> bool:
    """Whether a loop or a wait could need steps from before those that were read."""
    if trail.requests:
        return False
    moves = trail.moves
    if len(moves) < COMPARED * trail.repeats - 2:
        return True
    outcomes = [move.result.outcome for move in moves]
    failures = [move.result.outcome for move in moves[-2:] if move.result.is_an_error]
    is_gated = any(outcomes.count(failure) > trail.repeats for failure in failures)
    return is_gated or moves[-1].drifting >= len(moves) - 2 * LONGEST_CYCLE


def _most_messages(guard: GuardSettings) -> int:
    steps = max(DRIFT_FACTOR * guard.wait_steps + LONGEST_CYCLE, KEPT * guard.repeats)
    return min(MESSAGES_A_STEP * steps, MAX_READ)


def _asked_in(opening: Sequence[Entry]) -> str:
    said = [one for entry in opening for one in said_by(entry)]
    return next((one.words for one in reversed(said) if one.source == "person"), "")


def _length_of(request: ModelRequest) -> int:
    return len(raw_messages(request.original) if request.original else request.entries)


def _checksums(request: ModelRequest, window: slice) -> tuple[int, ...]:
    """One for each message. A client's are not decoded for it."""
    if request.original:
        return tuple(map(crc32, raw_messages(request.original)[window]))
    return tuple(map(_checksum, request.entries[window]))


def _checksum(entry: Entry) -> int:
    blocks = [*entry.blocks, *(block for output in entry.outputs for block in output.blocks)]
    return hash((entry.role, *(block.url if isinstance(block, Image) else block.text for block in blocks)))


def trail_of(request: ModelRequest, guard: GuardSettings) -> Trail:
    """The trail of a request alone, with no memory."""
    return _begun(request, opening_of(request), [], guard).trail
