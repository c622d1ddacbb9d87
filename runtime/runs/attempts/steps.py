"""An attempt's steps, put together for the verifier from the requests and replies that pass. Pure.

No one request has them all: a history is compacted, a server may keep it, and a sub-agent has its own.
"""

from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from cachetools import LRUCache

from turnward.actors.grader.digest import Line, RunText, clipped, lines_of, opening_in, task_in
from turnward.actors.guard.steps.harnesses import agent_of
from turnward.protocol.conversation import Completion, Entry, ModelRequest
from turnward.protocol.formats import continued_from, entries_of
from turnward.protocol.formats.base import has_tools
from turnward.protocol.tenancy import TurnKey

STEP_CHARS = 100_000
MOST_CHARS = 4_000_000
"""Past this the earliest go, as they would in the digest."""
MOST_CONVERSATIONS = 256


class _Step(NamedTuple):
    text: str
    with_tools: bool


class _Conversation(NamedTuple):
    name: Hashable
    with_tools: bool


class StepLog:
    """Each line once, in the order in which it was first seen."""

    def __init__(self, safe: Callable[[str], str]) -> None:
        """`safe` takes keys out of a text."""
        self._safe = safe
        self._tasks: dict[bool, str] = {}
        """The first that was given with tools, and the first without."""
        self._steps: deque[_Step] = deque()
        self._chars = 0
        self._lost = 0
        self._seen: LRUCache[_Conversation, Counter[int]] = LRUCache(MOST_CONVERSATIONS)
        self._awaited: LRUCache[TurnKey, _Conversation] = LRUCache(MOST_CONVERSATIONS)

    def note_request(self, key: TurnKey, request: ModelRequest) -> None:
        agent = agent_of(request.original.headers) if request.original else None
        is_stored = bool(continued_from(request))  # Then all that it holds is new.
        conversation = _Conversation(key if is_stored else (key.session, agent), has_tools(request))
        self._awaited[key] = conversation
        entries = entries_of(request)
        opening = [] if is_stored else opening_in(entries)
        lines = [line for entry in entries[len(opening) :] for line in lines_of(entry)]
        if task := task_in(opening):
            self._note_task(task, conversation)
        self._add(self._unseen(lines, conversation), conversation)

    def note_reply(self, key: TurnKey, reply: Completion) -> None:
        if conversation := self._awaited.pop(key, None):
            lines = list(lines_of(Entry("assistant", reply.sendable)))
            self._seen.setdefault(conversation, Counter()).update(hash(line.identity) for line in lines)
            self._add(lines, conversation)

    def as_text(self) -> RunText:
        """Of an agent that has tools, the requests without them are side jobs, such as making a title."""
        with_tools = any(step.with_tools for step in self._steps)
        lost = [f"[{self._lost} earlier entries left out]"] if self._lost else []
        steps = [step.text for step in self._steps if step.with_tools == with_tools]
        return RunText(self._tasks.get(with_tools, ""), [*lost, *steps])

    def _note_task(self, task: str, conversation: _Conversation) -> None:
        """A later one, such as a sub-agent's, is a step."""
        task = self._safe(task)
        if self._tasks.setdefault(conversation.with_tools, task) != task:
            self._add(self._unseen([Line(f"[user] {task}", task)], conversation), conversation)

    def _unseen(self, lines: Iterable[Line], conversation: _Conversation) -> list[Line]:
        """A line that a history has more often than was seen before has been said again."""
        seen = self._seen.setdefault(conversation, Counter())
        here: Counter[int] = Counter()
        unseen = []
        for line in lines:
            identity = hash(line.identity)
            here[identity] += 1
            if here[identity] > seen[identity]:
                seen[identity] += 1
                unseen.append(line)
        return unseen

    def _add(self, lines: Iterable[Line], conversation: _Conversation) -> None:
        for line in lines:
            text = clipped(self._safe(line.text), STEP_CHARS)
            self._steps.append(_Step(text, conversation.with_tools))
            self._chars += len(text)
        while self._chars > MOST_CHARS:
            self._chars -= len(self._steps.popleft().text)
            self._lost += 1
