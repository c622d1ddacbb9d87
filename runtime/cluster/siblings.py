"""A worker's end of the hub."""

import logging
from collections.abc import Awaitable, Callable

import trio

from turnward.actors.kernel.tasks import background
from turnward.protocol.errors import TurnwardError
from turnward.protocol.settings import Settings
from turnward.runtime.cluster.hub import POLL_SECONDS
from turnward.runtime.cluster.pipe import (
    Answers,
    Changed,
    Get,
    Gone,
    Hello,
    Letter,
    Note,
    Pipe,
    Poll,
    Questions,
    Swap,
)

Answerer = Callable[[bytes], Awaitable[bytes | None]]


class Siblings:
    def __init__(self, stream: trio.SocketStream) -> None:
        self.node = ""
        self.on_mail: Callable[[bytes], None] = lambda mail: None
        self.on_connect: Callable[[], None] = lambda: None
        self.on_change: Callable[[], None] = lambda: None
        self.on_gone: Callable[[str], None] = lambda node: None
        self.answerers: dict[str, Answerer] = {}
        """By topic."""
        self.pipe, self._questions = Pipe(stream), Questions()

    async def run(self, task_status: trio.TaskStatus[Settings]) -> None:
        """Returns if the hub has gone."""

        async def answer(poll: Poll) -> None:
            value = None
            try:
                value = await self.answerers[poll.topic](poll.detail)
            except Exception:
                logging.getLogger("turnward").exception("another worker's question failed")
            self.pipe.send(Answers(poll.id, [value] if value else []))

        async def take(note: Note) -> None:
            match note:
                case Hello(self_node, settings):
                    self.node = self_node
                    task_status.started(settings)
                case Letter(_, mail):
                    self.on_mail(mail)
                case Changed():
                    self.on_change()
                case Gone(node):
                    self.on_gone(node)
                case Poll():
                    nursery.start_soon(answer, note)
                case Answers():
                    self._questions.answer(note)

        async with background() as nursery:
            await self.pipe.run(take)

    async def send(self, node: str, mail: bytes) -> bool:
        self.pipe.send(Letter(node, mail))
        await trio.lowlevel.checkpoint()
        return True

    async def poll(self, topic: str, detail: bytes = b"") -> list[bytes]:
        return await self.ask(lambda number: Poll(number, topic, detail))

    async def ask(self, question: Callable[[int], Note]) -> list[bytes]:
        with trio.move_on_after(2 * POLL_SECONDS):
            answers = await self._questions.ask(self.pipe, question)
            if answers.error:
                raise TurnwardError.of(answers.error)
            return answers.values
        raise TurnwardError("store_failed", "The process that started this worker does not answer.")


class HubVault:
    """One that the hub keeps in its memory."""

    def __init__(self, siblings: Siblings, name: str) -> None:
        self._siblings, self._name = siblings, name

    async def get(self, key: str) -> bytes | None:
        return next(iter(await self._siblings.ask(lambda number: Get(number, self._name, key))), None)

    async def swap(self, key: str, old: bytes | None, new: bytes | None, ttl: float) -> bool:
        return bool(await self._siblings.ask(lambda number: Swap(number, self._name, key, old, new)))

    async def sweep(self) -> None:
        pass
