"""Reads a conversation as the moves that an agent has made since a person last spoke."""

import copy
import re
from array import array
from collections.abc import Sequence
from typing import Literal, NamedTuple

from turnward.actors.guard.steps.harnesses import Said, bare_result, interjection_in, said_in
from turnward.actors.guard.steps.moves import Action, Move, Observation, at_once
from turnward.actors.guard.steps.signs import EDGE, RequestedRepeats, is_go_on
from turnward.protocol.conversation import Block, Declined, Entry, Foreign, Image, Text, ToolOutput, ToolUse
from turnward.protocol.draft import MAX_TOOL_CALLS
from turnward.protocol.formats.base import NOTICE_MARK

COMPARED = 8
"""Times `repeats`, how many earlier steps a step is compared with."""
KEPT = 32
"""Times `repeats`, how many steps a trail holds."""


class _Step(NamedTuple):
    """The latest step, whose results may still be coming."""

    actions: tuple[Action, ...]
    ids: tuple[int, ...]
    """Of its calls. Empty if it was written as text."""
    results: tuple[Observation, ...] = ()

    @property
    def identity(self) -> int:
        return hash((self.ids[:1], self.actions[0].exact))


class Trail:
    """Fingerprints only. Every field is immutable, so a copy is cheap and shares its moves."""

    def __init__(self, repeats: int, request: str = "") -> None:
        """`request` is what the person opened with, if the entries to come begin later than that."""
        self.repeats = repeats
        self.requested = RequestedRepeats.of(request)
        self.moves: tuple[Move, ...] = ()
        """Those that have a result."""
        self.calls_tools = False
        self.requests = 0
        """How often a person has spoken."""
        self.has_replied = False
        """It has read a reply since it was last shortened."""
        self._interrupted: Trail | None = None
        self._skips_until: Literal["summary", "reply"] | None = None
        self._step: _Step | None = None
        self._is_under_way = False
        self._heard: tuple[int, ...] = ()
        """The last messages, without their numbers. One that comes again is taken for a program's."""

    def copy(self) -> "Trail":
        return copy.copy(self)

    def before_last_words(self) -> "Trail":
        """As it was before a person spoke, if the agent has not replied to that yet."""
        return self._interrupted or self

    def add(self, entry: Entry) -> None:
        if entry.role == "assistant":
            self._reply(entry)
            return
        for output in entry.outputs:
            self._take(output)
        said = [said_in(block.text) for block in entry.blocks if isinstance(block, Text)]
        if said and entry.role == "system" and not interjection_in(entry.text):
            said = [Said("summary" if said[-1].source == "summary" else "notice", "")]
        if pictures := _marks_of(entry.blocks):
            said.append(Said("person", pictures))
        if said:
            self._hear(said)

    def shortened(self, kept: int | None, until: Literal["summary", "reply"]) -> "Trail":
        """Its first `kept` moves, for a history that has lost them. What that opens with is not read again.

        The agent no longer has what it read in those steps, so reading it again is not stale.
        """
        trail = self.copy()
        trail.moves = tuple(_without_lines(move)._replace(identity=0) for move in self.moves[:kept])
        trail.has_replied = False
        trail._interrupted = None
        trail._step = None
        trail._skips_until = until
        return trail

    def _reply(self, entry: Entry) -> None:
        self._is_under_way = True
        self.has_replied = True
        self._skips_until = None
        self._interrupted = None
        step = self._step
        has_words = any(isinstance(block, Text | Declined) and block.text for block in entry.blocks)
        awaits_results = step is not None and bool(step.ids) and not step.results
        if entry.calls:
            self._call(entry.calls, step if awaits_results else None)
        elif has_words and not awaits_results:
            if step and not (step.results or step.actions[0].acts):  # It spoke again, unprompted.
                self._got(Observation.of("", step.actions[0]))
            action = Action.of_text(entry.text, may_act=not self.calls_tools)
            self._step = None if _ends_with_our_notice(entry.text) else _Step((action,), ())

    def _call(self, calls: Sequence[ToolUse], begun: _Step | None) -> None:
        """`begun` has the calls before these, of a reply that came as several entries."""
        self.moves = without_last_talk(self.moves) if self.calls_tools else ()
        self.calls_tools = True
        begun = begun or _Step((), ())
        calls = calls[: MAX_TOOL_CALLS - len(begun.ids)]
        actions = begun.actions + tuple(map(Action.of_call, calls))
        self._step = _Step(actions, begun.ids + tuple(hash(call.id) for call in calls))

    def _take(self, output: ToolOutput) -> None:
        text = "\n".join(block.text for block in output.blocks if block.text)
        if words := interjection_in(text):
            self._begin_again(words)
        if not (step := self._step):
            return
        if step.ids.count(hash(output.call_id)) == 1:
            action = step.actions[step.ids.index(hash(output.call_id))]
        else:
            action = step.actions[min(len(step.results), len(step.actions) - 1)]
        self._got(Observation.of(bare_result(text) + _marks_of(output.blocks), action, flagged=output.error))

    def _hear(self, said: list[Said]) -> None:
        """A user's message is a command's result, a program's prompt, a summary, or a person."""
        step = self._step
        summaries = [place for place, one in enumerate(said) if one.source == "summary"]
        awaits_output = step is not None and not (step.ids or step.results) and step.actions[0].acts
        if summaries and self._is_under_way and not awaits_output:
            self.moves = tuple(map(_without_lines, self.moves))
            said = said[summaries[-1] + 1 :]
            if self._skips_until == "summary":
                self._skips_until = None
        if self._skips_until:
            return
        text = "\n".join(one.words for one in said if one.words)
        own_words = "\n".join(one.words for one in said if one.source == "person")
        is_a_prompt = not own_words or is_go_on(own_words)
        shape = hash(re.sub(r"\d+", "", text[:1_000]))
        was_heard = shape in self._heard and not text.endswith(("?", "？"))  # A question is a person's.
        if step and awaits_output:
            self._take_as_output(text, step.actions[0], is_automatic=is_a_prompt or was_heard)
        elif own_words and not (self._is_under_way and (is_a_prompt or was_heard)):
            self._begin_again(own_words)
        elif step and not step.actions[0].acts:
            self._answer_talk(text, step, is_a_prompt=is_a_prompt)
        elif step and step.results and _may_be_output(said):
            self._got(Observation.of(bare_result(text), Action(0, 0)))
        if text:
            self._heard = (*self._heard[-COMPARED * self.repeats :], shape)

    def _take_as_output(self, text: str, action: Action, *, is_automatic: bool) -> None:
        result = Observation.of(bare_result(text), action)
        earlier = [move.result.outcome for move in self.moves if move.action.exact == action.exact][-3:]
        was_steady = len(earlier) == 3 and len(set(earlier)) == 1
        if was_steady and not is_automatic and result.outcome != earlier[0] and result.kind != "failure":
            self.moves = ()  # What always gave the same has given something else: perhaps a person spoke.
        self._got(result)

    def _answer_talk(self, text: str, step: _Step, *, is_a_prompt: bool) -> None:
        """A program's prompts count as one whatever their numbers. A word or two to a person is no loop."""
        if step.results and not text:
            return
        [action] = step.actions
        result = Observation.of(bare_result(text), action)
        if is_a_prompt:
            result = result._replace(outcome=hash(re.sub(r"\w*\d\w*", "", text[:EDGE])), lines=b"")
        if result.kind != "failure":
            result = result._replace(kind="other" if is_a_prompt or action.is_a_query else "bare")
        self._got(result)

    def _begin_again(self, request: str) -> None:
        self._interrupted = self._interrupted or self.copy()
        self.moves = ()
        self._step = None
        self.requests += 1
        self.requested = RequestedRepeats.of(request)

    def _got(self, result: Observation) -> None:
        """Add a result to the latest step, and make its move anew."""
        step = self._step
        assert step
        if len(step.results) > MAX_TOOL_CALLS:
            return
        earlier = self.moves[:-1] if step.results else self.moves
        self._step = step._replace(results=(*step.results, result))
        move = Move(step.identity, at_once(step.actions), Observation.together(self._step.results))
        compared = COMPARED * self.repeats
        moves = [*earlier[-KEPT * self.repeats :], _after(earlier[-compared:], move)]
        if len(moves) > compared:
            moves[-compared - 1] = _without_lines(moves[-compared - 1])
        self.moves = tuple(moves)


def _may_be_output(said: list[Said]) -> bool:
    """Some programs pass on a screenshot or a page as the user's, after the tool's own result."""
    words = [one.words for one in said if one.source != "notice"]
    return any(not (is_go_on(text) and len(text) < 80) for text in words)


def identity_of(reply: Entry) -> int:
    """That of the move which this reply begins."""
    if calls := reply.calls:
        return _Step((Action.of_call(calls[0]),), (hash(calls[0].id),)).identity
    return _Step((Action.of_text(reply.text, may_act=True),), ()).identity


def _after(earlier: Sequence[Move], move: Move) -> Move:
    """The move, with how it compares with those before it."""
    alike = [other for other in earlier if other.action.exact == move.action.exact]
    if same := next((other for other in alike if _fails_alike(other.result, move.result)), None):
        move = move._replace(result=move.result._replace(outcome=same.result.outcome))
    result = move.result
    seen = len(list(filter(move.repeats, alike)))
    breaks_ground = bool(result.worked_on.difference(*(other.result.worked_on for other in earlier)))
    # Sleeping for another length of time is no new action.
    peers = [other for other in earlier if other.action.sleeps] if move.action.sleeps else alike
    idle = 0
    drifting = 0
    if not breaks_ground and result.outcome in [other.result.outcome for other in peers]:
        idle = earlier[-1].idle + 1
    if idle or (not breaks_ground and result.cause in [other.result.cause for other in peers]):
        drifting = earlier[-1].drifting + 1
    novelty = 1.0 if breaks_ground else _novelty(result, earlier)
    return move._replace(
        seen=seen, breaks_ground=breaks_ground, novelty=novelty, idle=idle, drifting=drifting
    )


def _fails_alike(one: Observation, other: Observation) -> bool:
    """Long failures have progress bars and counters in them. In a short one, a number is news."""
    are_long_failures = one.kind == other.kind == "failure" and one.size > EDGE
    return are_long_failures and one.ending == other.ending and abs(one.size - other.size) < one.size / 100


def _novelty(result: Observation, earlier: Sequence[Move]) -> float:
    if not (lines := set(array("I", result.lines))):
        return 1.0
    new = lines.difference(array("I", b"".join(other.result.lines for other in earlier)))
    return len(new) / len(lines)


def _without_lines(move: Move) -> Move:
    return move._replace(result=move.result._replace(lines=b"")) if move.result.lines else move


def without_last_talk(moves: tuple[Move, ...]) -> tuple[Move, ...]:
    """What an agent says between its calls hides no loop of theirs."""
    while moves and not moves[-1].action.acts:
        moves = moves[:-1]
    return moves


def _ends_with_our_notice(reply: str) -> bool:
    return NOTICE_MARK in reply.rstrip().rpartition("\n")[2]


def _marks_of(blocks: Sequence[Block]) -> str:
    """A mark for each picture or file, since a new one is news too."""
    shown = [block.url if isinstance(block, Image) else repr(block) for block in blocks if _is_a_file(block)]
    return "".join(f"[file of {len(file)}, {hash(file) % 10**9}]" for file in shown)


def _is_a_file(block: Block) -> bool:
    return isinstance(block, Image | Foreign)
