"""Reads a conversation as the moves that an agent has made since a person last spoke."""

import copy
import re
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from turnward.actors.guard.steps.harnesses import (
    Said,
    bare_result,
    interjection_in,
    is_headed_as_a_summary,
    said_in,
)
from turnward.actors.guard.steps.moves import Action, Move, Observation, at_once
from turnward.actors.guard.steps.signs import EDGE, RequestedRepeats, is_go_on
from turnward.protocol.conversation import Block, Declined, Entry, Foreign, Image, Text, ToolOutput, ToolUse
from turnward.protocol.draft import MAX_TOOL_CALLS
from turnward.protocol.formats.base import NOTICE_MARK

COMPARED = 8
"""Times `repeats`, how many earlier steps a step is compared with."""
MAX_COMPARED = 80
"""A caller chooses `repeats`, and must not be able to make each step cost more than this."""
KEPT = 32
"""Times `repeats`, how many steps a trail holds."""
MAX_SPOKEN = 64
MANY_CALLS = 16
"""The results of a reply with more are only compared whole, which bounds the time that a request takes."""
_OPENING = 60

Moves = tuple[Move, ...]


class _Step(NamedTuple):
    """The latest step, whose results may still be coming."""

    actions: tuple[Action, ...] = ()
    ids: tuple[int, ...] = ()
    """Of its calls. Empty if it was written as text."""
    results: tuple[Observation, ...] = ()

    @property
    def identity(self) -> int:
        return hash((self.ids[:1], self.actions[0].exact))

    @property
    def only_talks(self) -> bool:
        return not self.actions[0].acts

    @property
    def awaits_results(self) -> bool:
        return bool(self.ids) and not self.results

    @property
    def awaits_output(self) -> bool:
        """It is a command in text, whose output will come as the user's message."""
        return not (self.ids or self.results or self.only_talks)

    def with_calls(self, calls: Sequence[ToolUse]) -> "_Step":
        calls = calls[: MAX_TOOL_CALLS - len(self.ids)]
        actions = self.actions + tuple(map(Action.of_call, calls))
        return _Step(actions, self.ids + tuple(hash(call.id) for call in calls))

    def action_for(self, output: ToolOutput) -> Action:
        """By its call's id if that is its own, and otherwise by its place."""
        if self.ids.count(hash(output.call_id)) == 1:
            return self.actions[self.ids.index(hash(output.call_id))]
        return self.actions[min(len(self.results), len(self.actions) - 1)]

    def move(self) -> Move:
        return Move(self.identity, at_once(self.actions), Observation.together(self.results))


class Trail:
    """Fingerprints only. Every field is immutable, so a copy is cheap and shares its moves."""

    def __init__(self, repeats: int, request: str = "", *, has_tools: bool = False) -> None:
        """`request` is what the person opened with, if the entries to come begin later than that."""
        self.repeats = repeats
        self.requested = RequestedRepeats.of(request)
        self.spoken: tuple[int, ...] = (hash(request),) if request else ()
        """The last things that a person said."""
        self.requests = 0
        """How often a person has spoken."""
        self.calls_tools = False
        self._has_tools = has_tools
        self.has_replied = False
        """It has read a reply in this history."""
        self._was_carried = False
        """It comes from an earlier history, so what this one opens with has been read already."""
        self._earlier: Moves = ()
        self._step: _Step | None = None
        self._moves: Moves | None = ()
        self._interrupted: Trail | None = None
        self._heard: tuple[int, ...] = ()
        """The last messages, without their numbers. One that comes again is taken for a program's."""

    @property
    def moves(self) -> Moves:
        """The steps that have a result. The latest is compared with the others only when it is needed."""
        if self._moves is None:
            assert self._step
            self._moves = _extended(self._earlier, self._step.move(), self.repeats)
        return self._moves

    @property
    def _is_an_agents(self) -> bool:
        """In a plain chat, one answer to many questions is no loop."""
        return self._has_tools or self.calls_tools

    def copy(self) -> "Trail":
        return copy.copy(self)

    def before_last_words(self) -> "Trail":
        """As it was before a person spoke, if the agent has not replied to that yet."""
        return self._interrupted or self

    def carried(self, kept: int | None = None) -> "Trail":
        """Its first `kept` moves, for a history that has lost them.

        The agent no longer has what it read in those steps, so reading it again is not stale.
        """
        trail = self.copy()
        trail._restart(tuple(_without_lines(move)._replace(identity=0) for move in self.moves[:kept]))
        trail.has_replied = False
        trail._was_carried = True
        trail._interrupted = None
        return trail

    def add(self, entry: Entry) -> None:
        if entry.role == "assistant":
            self._reply(entry)
        elif self.has_replied or not self._was_carried:
            for output in entry.outputs:
                self._take(output)
            if said := said_by(entry):
                self._hear(said)

    def _restart(self, moves: Moves, step: _Step | None = None) -> None:
        """Go on from these moves, with a step that has no result yet."""
        self._earlier = moves
        self._moves = moves
        self._step = step

    def _got(self, result: Observation) -> None:
        assert self._step
        if len(self._step.results) <= MAX_TOOL_CALLS:
            self._step = self._step._replace(results=(*self._step.results, result))
            self._moves = None

    def _reply(self, entry: Entry) -> None:
        """In Responses, one reply comes as several entries."""
        self.has_replied = True
        self._interrupted = None
        step = self._step
        if step and step.awaits_results:
            self._step = step.with_calls(entry.calls)
        elif entry.calls:
            earlier = without_last_talk(self.moves) if self.calls_tools else ()
            self.calls_tools = True
            self._restart(earlier, _Step().with_calls(entry.calls))
        elif any(isinstance(block, Text | Declined) and block.text for block in entry.blocks):
            if step and step.only_talks and not step.results:  # It spoke again, unprompted.
                self._got(Observation.of("", step.actions[0]))
            action = Action.of_text(entry.text, may_act=not self.calls_tools)
            self._restart(self.moves, None if _ends_with_our_notice(entry.text) else _Step((action,)))

    def _take(self, output: ToolOutput) -> None:
        text = "\n".join(block.text for block in output.blocks if block.text)
        if words := interjection_in(text):
            self._begin_again(words)
        if self._step:
            result = bare_result(text) + _marks_of(output.blocks)
            if len(self._step.actions) > MANY_CALLS:
                result = f"{result[:_OPENING]} [{hash(result) % 10**9}]"
            self._got(Observation.of(result, self._step.action_for(output), flagged=output.error))

    def _hear(self, said: list[Said]) -> None:
        """A user's message is a command's result, a program's prompt, a summary, or a person."""
        awaits_output = self._step is not None and self._step.awaits_output
        if self.has_replied and not awaits_output:
            said = self._after_any_summary(said)
        step = self._step
        text = "\n".join(one.words for one in said if one.words)
        own_words = "\n".join(one.words for one in said if one.source == "person")
        shape = hash(re.sub(r"\d+", "", text[:1_000]))
        is_a_prompt = not own_words or is_go_on(own_words)
        is_automatic = is_a_prompt or (shape in self._heard and not self._is_a_persons_question(text))
        if step and awaits_output:
            self._take_as_output(text, step, is_automatic=is_automatic)
        elif own_words and not (self.has_replied and is_automatic):
            self._begin_again(*(one.words for one in said if one.source == "person"))
        elif step and step.only_talks:
            is_a_notice = all(one.source == "notice" for one in said)
            self._answer_talk(text, step, is_a_prompt=is_a_prompt, is_a_notice=is_a_notice)
        elif step and step.results and _may_be_output(said):
            self._got(Observation.of(bare_result(text), Action(0, 0)))
        if text:
            self._heard = (*self._heard[-COMPARED * self.repeats :], shape)

    def _after_any_summary(self, said: list[Said]) -> list[Said]:
        """What came before a summary is old, and what the agent had read is lost to it."""

        def is_a_summary(one: Said) -> bool:
            return one.source == "summary" or (self.calls_tools and is_headed_as_a_summary(one.words))

        summaries = [place for place, one in enumerate(said) if is_a_summary(one)]
        if not summaries:
            return said
        self._restart(tuple(map(_without_lines, self.moves)))
        return said[summaries[-1] + 1 :]

    def _is_a_persons_question(self, text: str) -> bool:
        """A question that comes again is a program's only if it is put to an agent that no longer acts."""
        only_talked = self._step is not None and self._step.only_talks
        is_idle = self._is_an_agents and only_talked and not any(move.action.acts for move in self.moves)
        return text.endswith(("?", "？")) and not is_idle

    def _take_as_output(self, text: str, step: _Step, *, is_automatic: bool) -> None:
        [action] = step.actions
        result = Observation.of(bare_result(text), action)
        earlier = [move.result.outcome for move in self.moves if move.action.exact == action.exact][-3:]
        was_steady = len(earlier) == 3 and len(set(earlier)) == 1
        if was_steady and not is_automatic and result.outcome != earlier[0] and result.kind != "failure":
            self._restart((), step)  # What always gave the same has changed: perhaps a person spoke.
        self._got(result)

    def _answer_talk(self, text: str, step: _Step, *, is_a_prompt: bool, is_a_notice: bool) -> None:
        """An agent's prompts count as one whatever their numbers. A plain chat is given longer."""
        if step.results and not text:
            return
        [action] = step.actions
        result = Observation.of(bare_result(text), action)
        is_an_agents_remark = self._is_an_agents and action.is_a_phrase
        if is_a_notice or is_an_agents_remark:
            result = result._replace(outcome=hash(re.sub(r"\w*\d\w*", "", text[:EDGE])), lines=b"")
        if (is_a_prompt or is_an_agents_remark) and result.kind != "failure":
            result = result._replace(kind="other", prompts=True)
        self._got(result)

    def _begin_again(self, *words: str) -> None:
        self._interrupted = self._interrupted or self.copy()
        self._restart(())
        self.requests += 1
        self.requested = RequestedRepeats.of("\n".join(words))
        self.spoken = (*self.spoken, *map(hash, words))[-MAX_SPOKEN:]


def said_by(entry: Entry) -> list[Said]:
    """The texts and pictures of an entry that is not the model's."""
    said = [said_in(block.text) for block in entry.blocks if isinstance(block, Text)]
    if said and entry.role == "system" and not interjection_in(entry.text):
        said = [Said("summary" if said[-1].source == "summary" else "notice", "")]
    if pictures := _marks_of(entry.blocks):
        said.append(Said("person", pictures))
    return said


def _extended(earlier: Moves, move: Move, repeats: int) -> Moves:
    compared = min(COMPARED * repeats, MAX_COMPARED)
    moves = [*earlier[-KEPT * repeats :], _after(earlier[-compared:], move)]
    if len(moves) > compared:
        moves[-compared - 1] = _without_lines(moves[-compared - 1])
    return tuple(moves)


def _may_be_output(said: list[Said]) -> bool:
    """Some programs pass on a screenshot or a page as the user's, after the tool's own result."""
    words = [one.words for one in said if one.source != "notice"]
    return any(not (is_go_on(text) and len(text) < 80) for text in words)


def identity_of(reply: Entry) -> int:
    """That of the move which this reply begins."""
    if calls := reply.calls:
        return _Step().with_calls(calls[:1]).identity
    return _Step((Action.of_text(reply.text, may_act=True),)).identity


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
    if idle or (not breaks_ground and result.shape in [other.result.shape for other in peers]):
        drifting = earlier[-1].drifting + 1
    # An edit is news whatever its result shows, and so is a question that has not been asked before.
    looks_again = not move.action.changes and move.action.rough in [other.action.rough for other in earlier]
    may_be_stale = alike or move.action.message or (looks_again and not breaks_ground)
    novelty = _novelty(result, earlier) if may_be_stale else 1.0
    return move._replace(
        seen=seen, breaks_ground=breaks_ground, novelty=novelty, idle=idle, drifting=drifting
    )


def _fails_alike(one: Observation, other: Observation) -> bool:
    """Long failures have progress bars and counters in them. In a last line, a number is news."""
    are_long_failures = one.kind == other.kind == "failure" and one.size > EDGE
    return are_long_failures and one.ending == other.ending and abs(one.size - other.size) < one.size / 100


def _novelty(result: Observation, earlier: Sequence[Move]) -> float:
    if not (lines := set(array("I", result.lines))):
        return 1.0
    new = lines.difference(array("I", b"".join(other.result.lines for other in earlier)))
    return len(new) / len(lines)


def _without_lines(move: Move) -> Move:
    return move._replace(result=move.result._replace(lines=b"")) if move.result.lines else move


def without_last_talk(moves: Moves) -> Moves:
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
