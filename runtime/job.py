"""One command being carried out: its turn, the settings it runs with, and its result so far."""

import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import trio
from msgspec.structs import replace

from turnward.actors.kernel.turn import CANCELLED
from turnward.actors.model_turn import ModelTurn
from turnward.criteria import library
from turnward.protocol.calls import Case
from turnward.protocol.chat import Message, Opaque
from turnward.protocol.commands import Addressed, Cancel, Opening, Step, ToolResult, Track
from turnward.protocol.errors import TurnwardError
from turnward.protocol.events import Ended
from turnward.protocol.results import Rubric
from turnward.protocol.settings import CriteriaSpec, Route, Settings
from turnward.runtime.crew import Crew
from turnward.runtime.functions import as_text

MAX_WAITING_STEPS = 64


@dataclass(frozen=True)
class Subtask:
    """What a sub-agent provider is asked to answer."""

    messages: list[Message]
    tools: Sequence[Callable[..., Any]]
    candidate: int


Provider = Callable[[Subtask], Awaitable[str]]


class Relay(NamedTuple):
    """A proxy client's request."""

    body: Opaque
    streamed: bool


@dataclass(frozen=True)
class Extras:
    """What only code in this process can give a turn."""

    trusted: bool = False
    """Criteria may be a path."""
    route: Route | None = None
    tools: Sequence[Callable[..., Any]] = ()
    providers: Mapping[str, Provider] = field(default_factory=dict)
    relay: Relay | None = None
    foreign_agent: bool = False
    """The agent that asked runs elsewhere, so there is no turn of its own for sub-agents to join."""


@dataclass(eq=False)
class Job:
    crew: Crew
    command: Opening
    extras: Extras
    settings: Settings
    turn: ModelTurn
    result: dict[str, Any] = field(default_factory=dict)
    """Fields of `ended`."""
    ended: Ended | None = None
    began: float = field(default_factory=time.time)
    finished: trio.Event = field(default_factory=trio.Event)
    _steps: list[Step] = field(default_factory=list)
    _results: dict[str, ToolResult | None] = field(default_factory=dict)
    _arrival: trio.lowlevel.ParkingLot = field(default_factory=trio.lowlevel.ParkingLot)

    def deliver(self, command: Addressed) -> None:
        """Take a command for the running turn, without waiting."""
        match command:
            case Cancel():
                self.turn.stop(CANCELLED)
            case ToolResult() if command.id in self._results:  # One that comes too late is harmless.
                self._results[command.id] = command
                self._arrival.unpark_all()
            case Step():
                if not (isinstance(self.command, Track) and self.command.online):
                    raise TurnwardError("bad_message", "Only an online `track` takes steps.")
                if len(self._steps) >= MAX_WAITING_STEPS:
                    raise TurnwardError("busy", f"{MAX_WAITING_STEPS} steps are waiting to be scored.")
                self._steps.append(command)
                self._arrival.unpark_all()

    async def next_step(self) -> Step:
        while not self._steps:
            await self._arrival.park()
        return self._steps.pop(0)

    @contextmanager
    def expecting(self, call_id: str) -> Iterator[tuple[str, Callable[[], Awaitable[str]]]]:
        """An id for a tool call that no other open call has, and a way to wait for the owner's result."""
        while call_id in self._results:  # Sub-agents may be given the same ids.
            call_id += "+"

        async def answer() -> str:
            while (result := self._results[call_id]) is None:
                await self._arrival.park()
            if result.error:
                raise TurnwardError("tool_failed", as_text(result.content).removeprefix("Error: "))
            return as_text(result.content)

        self._results[call_id] = None
        try:
            yield call_id, answer
        finally:
            del self._results[call_id]

    def rubric(self, named: CriteriaSpec | None) -> Rubric:
        """The operator's default may be a path even when the caller's choice may not."""
        if named is None:
            return library.load(self.settings.verify.criteria, paths=True)
        return library.load(named, paths=self.extras.trusted)

    def case(self, problem: str, rubric: Rubric | None, context: str) -> Case:
        verifier, dry_run = self.settings.verifier, self.command.dry_run
        if not dry_run:
            route = self.settings.verifier_route()
            verifier = replace(verifier, **{name: getattr(route, name) for name in Route.__struct_fields__})
        return Case(
            problem=problem,
            context=context,
            rubric=rubric or Rubric([]),
            verifier=verifier,
            idle_timeout_ms=self.settings.idle_timeout_ms,
            dry_run=dry_run,
        )
