"""The other processes that serve the same sessions, behind one interface, however they are reached.

Messages from one process arrive in the order in which it sent them. None goes by way of a disk.
"""

import logging
import uuid
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import trio
from msgspec import Raw, Struct

from turnward.actors.kernel.tasks import background
from turnward.actors.kernel.turn import failure_from
from turnward.protocol import codec
from turnward.protocol.codec import Ask
from turnward.protocol.errors import Failure, TurnwardError
from turnward.runtime.state import StoreError

log = logging.getLogger("turnward")

R = TypeVar("R")
M = TypeVar("M", bound=Ask[Any])

SILENCE_SECONDS = 3.0
"""A process that has not answered by then is reported, and is not waited for again until it does."""
ANSWER_SECONDS = 2.5
"""One that needs longer says so, and is not taken for frozen."""
PING_SECONDS = 2.0
MAX_UNSENT = 10_000

_TOO_SLOW = Failure("busy", "Another worker or node is still busy with this session. Try again.")


class Connected(Ask[None]):
    """From a link: it has been made anew, and whatever was kept at its other end may be lost."""


class Left(Ask[None]):
    """From a link: a process has gone."""

    node: str


class StoreChanged(Ask[None]):
    """Another process has written to the store that we share."""


Receive = Callable[[bytes | Connected | Left | StoreChanged], None]


class Link(Protocol):
    """A way to other processes: the workers' hub, the broker, or sockets on this machine."""

    async def start(self, nursery: trio.Nursery, receive: Receive) -> None: ...

    async def send(self, node: str, data: bytes) -> bool:
        """Send to one process. False if it is not listening. It may raise StoreError."""

    async def broadcast(self, data: bytes) -> int:
        """Send to all the others, and say how many they are. It may raise StoreError."""


def new_node(family: str | None = None) -> str:
    """A name for a process. The workers behind one port are a family, and any other process is one alone."""
    return f"{family or uuid.uuid4().hex[:12]}-{uuid.uuid4().hex[:8]}"


def family_of(node: str) -> str:
    return node.partition("-")[0]


class Answers(NamedTuple, Generic[R]):
    """What the processes answered to one question."""

    values: list[R]
    complete: bool
    """False if some process could not be reached, or did not answer."""


class _Letter(Struct, tag=True):
    sender: str
    kind: str
    body: Raw
    number: int | None = None
    """Of a question, which gets a reply."""
    to_all: bool = False


class _Reply(Struct, tag=True):
    sender: str
    number: int
    body: bytes | None = None
    error: Failure | None = None


class _Ping(Ask[None]):
    pass


@dataclass(eq=False)
class _Poll:
    """A question that is out on one link."""

    expected: int | None = None
    unreachable: bool = False
    replies: dict[str, _Reply] = field(default_factory=dict)
    settled: trio.Event = field(default_factory=trio.Event)

    @property
    def complete(self) -> bool:
        return self.expected is not None and len(self.replies) >= self.expected


class _LinkState:
    """One link, with the messages that wait to go out on it and the questions that are open.

    A question normally waits for everyone that it went to. Once one has timed out, `_silent` counts those
    who did not answer and `_answering` names the rest, and later questions wait only for the rest. Whoever
    answers anything joins them, and when that is everyone, the line is well again.
    """

    def __init__(self, link: Link) -> None:
        self.transport = link
        self.polls: dict[int, _Poll] = {}
        self._silent = 0
        self._answering: set[str] = set()
        self._congested = False
        self._outbox, self._unsent = trio.open_memory_channel[tuple[_Letter, _Poll]](MAX_UNSENT)

    @property
    def problem(self) -> str | None:
        if self._congested:
            return "Messages to the other workers and nodes are not getting out in time."
        return f"{self._silent} of the other workers and nodes did not answer." if self._silent else None

    def post(self, letter: _Letter, poll: _Poll) -> None:
        try:
            self._outbox.send_nowait((letter, poll))
        except trio.WouldBlock:
            self._note_congestion()
            poll.unreachable = True
            self._check(poll)

    async def keep_sending(self) -> None:
        """All that are waiting go out together, so a burst costs one round trip."""
        while True:
            batch = [await self._unsent.receive()]
            waiting = self._unsent.statistics().current_buffer_used
            batch += [self._unsent.receive_nowait() for _ in range(waiting)]
            try:
                reached = await self.transport.broadcast(codec.packed([letter for letter, _ in batch]))
            except StoreError:  # The store reports the broker's outage.
                reached = None
            for _, poll in batch:
                poll.expected = reached
                poll.unreachable = reached is None
                self._check(poll)

    def take(self, reply: _Reply) -> None:
        if self._silent:
            self._answering.add(reply.sender)
        if poll := self.polls.get(reply.number):
            poll.replies[reply.sender] = reply
            self._check(poll)

    def note_gone(self, node: str) -> None:
        self._answering.discard(node)
        for poll in self.polls.values():
            if poll.expected and node not in poll.replies:
                poll.expected -= 1
                self._check(poll)

    def note_outcome(self, poll: _Poll) -> None:
        if poll.expected is None:
            if not poll.unreachable:
                self._note_congestion()
            return
        self._congested = False
        if not poll.settled.is_set():
            if not self._silent:
                log.error("a worker or node does not answer", extra={"answered": list(poll.replies)})
            self._silent = poll.expected - len(poll.replies)
            self._answering = set(poll.replies)
        elif self._silent and (poll.complete or len(self._answering) >= poll.expected):
            log.warning("every worker and node answers again")
            self._silent = 0

    def _note_congestion(self) -> None:
        if not self._congested:
            log.error("messages to the other workers and nodes are not getting out")
        self._congested = True

    def _check(self, poll: _Poll) -> None:
        went_out = poll.expected is not None
        the_rest_answered = self._silent and went_out and self._answering <= poll.replies.keys()
        if poll.unreachable or poll.complete or the_rest_answered:
            poll.settled.set()


class Cluster:
    """Tells and asks the other processes. Each kind of message has one listener or one answerer."""

    def __init__(self, nursery: trio.Nursery, node: str, hub: Link | None, beyond: Link | None) -> None:
        """`hub` reaches the other workers behind our port, and `beyond` reaches everyone else."""
        self.node = node
        self._nursery = nursery
        self._family = [_LinkState(hub)] if hub else []
        self._links = [*self._family]
        if beyond:
            self._links.append(_LinkState(beyond))
        self._listeners: dict[str, tuple[type, Callable[[Any], Any]]] = {}
        self._answerers: dict[str, tuple[type, Callable[[Any], Awaitable[Any]]]] = {}
        self._numbers = count()

    @property
    def problem(self) -> str | None:
        return next((link.problem for link in self._links if link.problem), None)

    def hear(self, kind: type[M], listener: Callable[[M], object]) -> None:
        """Call `listener` as each such message arrives, so in order. It must not wait."""
        self._listeners[kind.__name__] = (kind, listener)

    def answer(self, kind: type[M], answerer: Callable[[M], Awaitable[object]]) -> None:
        """Run `answerer` in a task for each such question. Its TurnwardError is raised in whoever asked."""
        self._answerers[kind.__name__] = (kind, answerer)

    async def start(self) -> None:
        for link in self._links:
            await link.transport.start(self._nursery, partial(self._receive, link))
            self._nursery.start_soon(link.keep_sending)
        if self._links:
            self._nursery.start_soon(self._keep_pinging)

    def tell_others(self, message: Ask[None], *, family_only: bool = False) -> None:
        """Send a message to all the others. It never waits."""
        for link in self._family if family_only else self._links:
            link.post(self._letter(message, to_all=True), _Poll())

    async def ask_others(self, question: Ask[R], *, family_only: bool = False) -> Answers[R]:
        links = self._family if family_only else self._links
        number = next(self._numbers)
        polls = {link: _Poll() for link in links}
        try:
            for link, poll in polls.items():
                link.polls[number] = poll
                link.post(self._letter(question, number, to_all=True), poll)
            with trio.move_on_after(SILENCE_SECONDS):
                for poll in polls.values():
                    await poll.settled.wait()
        finally:
            for link in links:
                link.polls.pop(number, None)
        for link, poll in polls.items():
            link.note_outcome(poll)
        values = []
        for reply in (reply for poll in polls.values() for reply in poll.replies.values()):
            if reply.error:
                raise TurnwardError.of(reply.error)
            if reply.body is not None:
                values.append(codec.decode(reply.body, question.reply_type(), binary=True))
        return Answers(values, all(poll.complete for poll in polls.values()))

    async def ask_all(self, question: Ask[R], *, family_only: bool = False) -> Answers[R]:
        """Ask this process and the others. They are asked whatever becomes of our own answer."""
        _, answerer = self._answerers[type(question).__name__]
        ours: list[R] = []

        async def ask_ourselves() -> None:
            ours.append(await answerer(question))

        async with background(), trio.open_nursery() as nursery:
            nursery.start_soon(ask_ourselves)
            theirs = await self.ask_others(question, family_only=family_only)
        return Answers([*ours, *theirs.values], theirs.complete)

    async def send(self, node: str, message: Ask[None]) -> bool:
        """Send to one process. False if it is not listening. It may raise StoreError."""
        own_family = self._family and family_of(node) == family_of(self.node)
        link = self._links[0] if own_family else self._links[-1]
        return await link.transport.send(node, codec.packed([self._letter(message)]))

    def _letter(self, message: Ask[Any], number: int | None = None, *, to_all: bool = False) -> _Letter:
        return _Letter(self.node, type(message).__name__, Raw(codec.packed(message)), number, to_all)

    async def _keep_pinging(self) -> None:
        """Ask the others now and then, so that health tells of a frozen process even with no turns."""
        while True:
            await trio.sleep(PING_SECONDS)
            await self.ask_others(_Ping())

    def _receive(self, link: _LinkState, received: bytes | Ask[None]) -> None:
        if isinstance(received, Left):
            link.note_gone(received.node)
        with _logging_faults():
            if isinstance(received, bytes):
                for letter in codec.decode(received, list[_Letter | _Reply], binary=True):
                    with _logging_faults():
                        self._open(link, letter)
            elif type(received).__name__ in self._listeners:
                _, listener = self._listeners[type(received).__name__]
                listener(received)

    def _open(self, link: _LinkState, letter: _Letter | _Reply) -> None:
        if isinstance(letter, _Reply):
            link.take(letter)
            return
        if letter.to_all and letter.sender == self.node:  # The broker sends to its sender too.
            return
        from_the_family = family_of(letter.sender) == family_of(self.node)
        is_a_copy = letter.to_all and from_the_family and link not in self._family  # The hub brings it too.
        heard = None if is_a_copy else self._hear(letter)
        if letter.number is not None:
            reply = _Reply(self.node, letter.number, heard)
            self._nursery.start_soon(self._reply, link, letter, reply, is_a_copy)

    def _hear(self, letter: _Letter) -> bytes | None:
        if letter.kind not in self._listeners:
            return None
        message_type, listener = self._listeners[letter.kind]
        return codec.packed(listener(codec.decode(bytes(letter.body), message_type, binary=True)))

    async def _reply(self, link: _LinkState, letter: _Letter, reply: _Reply, is_a_copy: bool) -> None:
        """Answer a question, even with nothing to say, since the asker counts its replies."""
        if letter.kind in self._answerers and not is_a_copy:
            message_type, answerer = self._answerers[letter.kind]
            try:
                with trio.move_on_after(ANSWER_SECONDS) as limit:
                    question = codec.decode(bytes(letter.body), message_type, binary=True)
                    reply.body = codec.packed(await answerer(question))
                reply.error = _TOO_SLOW if limit.cancelled_caught else None
            except Exception as raised:
                reply.error = failure_from(raised)
        with _logging_faults(), suppress(StoreError):  # The asker reports our silence.
            await link.transport.send(letter.sender, codec.packed([reply]))


@contextmanager
def _logging_faults() -> Iterator[None]:
    """Whatever another process sends, this one goes on."""
    try:
        yield
    except Exception:
        log.exception("a message from another process could not be handled")
