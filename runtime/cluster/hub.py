"""What a broker is to many nodes, the first process is to its workers."""

import uuid
from collections.abc import Mapping

import trio

from turnward.protocol.errors import TurnwardError
from turnward.protocol.settings import Settings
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
    Ready,
    Swap,
)
from turnward.runtime.state.vault import Vault

POLL_SECONDS = 3.0
"""A worker that takes longer is left out of the answer."""


class Hub:
    def __init__(self, nursery: trio.Nursery, settings: Settings, vaults: Mapping[str, Vault]) -> None:
        self._nursery, self._settings, self._vaults = nursery, settings, vaults
        self._workers: dict[str, Pipe] = {}
        self._questions = Questions()

    async def serve(self, stream: trio.SocketStream, ready: trio.Event) -> None:
        """One worker, until it has gone."""
        node, pipe = uuid.uuid4().hex[:12], Pipe(stream)

        async def take(note: Note) -> None:
            match note:
                case Ready():
                    self._workers[node] = pipe
                    ready.set()
                case Letter(to) if to in self._workers:
                    self._workers[to].send(note)
                case Changed():
                    self._tell_all(note, but=pipe)
                case Get():
                    pipe.send(await self._from_a_vault(note))
                case Poll():
                    self._nursery.start_soon(self._poll, pipe, note)
                case Answers():
                    self._questions.answer(note)

        pipe.send(Hello(node, self._settings))
        await pipe.run(take)
        self._workers.pop(node, None)
        self._tell_all(Gone(node), but=pipe)

    def _tell_all(self, note: Note, but: Pipe) -> None:
        for pipe in self._workers.values():
            if pipe is not but:
                pipe.send(note)

    async def _from_a_vault(self, call: Get) -> Answers:
        vault = self._vaults[call.vault]
        try:
            if isinstance(call, Swap):
                return Answers(call.id, [b""] * await vault.swap(call.key, call.old, call.new, 0))
            value = await vault.get(call.key)
        except TurnwardError as error:
            return Answers(call.id, [], error.failure)
        return Answers(call.id, [value] if value else [])

    async def _poll(self, asker: Pipe, poll: Poll) -> None:
        values: list[bytes] = []

        async def ask(pipe: Pipe) -> None:
            answers = await self._questions.ask(pipe, lambda number: Poll(number, poll.topic, poll.detail))
            values.extend(answers.values)

        with trio.move_on_after(POLL_SECONDS):
            async with trio.open_nursery() as nursery:
                for pipe in self._workers.values():
                    if pipe is not asker:
                        nursery.start_soon(ask, pipe)
        asker.send(Answers(poll.id, values))
