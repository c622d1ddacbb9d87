"""One turn, as the gateway's client follows it."""

from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from typing import Any
from urllib.parse import quote

import msgspec
import trio
from msgspec import Struct
from msgspec.structs import replace

from turnward.actors.kernel.tasks import background, worst_leaf
from turnward.protocol import codec
from turnward.protocol.commands import Addressed, Approval, Cancel, Opening, Resume, Start, ToolResult
from turnward.protocol.errors import Failure, FatalToolError, TurnwardError
from turnward.protocol.events import Ended, Error, ToolCalled, ToolReturned, TurnEvent
from turnward.protocol.message import Message
from turnward.runtime.agent.functions import FunctionTool, Shape, error_text
from turnward.runtime.agent.output import output_shape, unfenced
from turnward.runtime.doors.python.api import Api, TurnHandle
from turnward.runtime.doors.python.connecting import (
    DEFAULT_URL,
    TIMEOUT,
    Address,
    ReconnectingSocket,
    TokenSource,
)
from turnward.runtime.flows.live import Caller


class RemoteTurn:
    """One turn, as the gateway's client follows it."""

    def __init__(self, command: Addressed, tools: Mapping[str, FunctionTool], output: Shape | None) -> None:
        self.turn = command.turn
        self.session = command.session
        self.tools = tools
        self._output = output
        self.after = command.after if isinstance(command, Resume) else -1
        self.detached = isinstance(command, Resume) or (isinstance(command, Opening) and command.detach)
        self.calls: dict[str, trio.CancelScope] = {}
        self.unconfirmed: dict[str, Addressed] = {}
        """What is harmless to send again, if the connection may have lost it."""
        self.running_tools = 0
        self.started = False
        self.events: deque[TurnEvent | Error] = deque()
        self.error: TurnwardError | None = None
        """Why no more events will come. A refused command that leaves the turn running is in `events`."""
        self.ended: Ended | None = None
        self.arrival = trio.lowlevel.ParkingLot()

    @property
    def over(self) -> bool:
        return bool(self.ended or self.error)

    def note_sent(self, command: Addressed) -> None:
        if isinstance(command, Cancel):
            self.unconfirmed[""] = command
        elif isinstance(command, ToolResult | Approval):
            self.unconfirmed[command.id] = command

    def end(self, ended: Ended) -> None:
        self.ended = ended
        self.stop_tools()
        if self._output and ended.output is not None:
            try:  # The gateway knew only the schema, and a type may ask for more.
                ended.output = self._output.decode(unfenced(ended.text))
            except TurnwardError as error:
                ended.outcome = "failed"
                ended.output = None
                ended.error = Failure("bad_output", str(error))
            if ended.verdict:
                ended.verdict.output = ended.output

    def fail(self, code: str, message: str) -> None:
        self.error = self.error or TurnwardError(code, message)
        self.stop_tools()
        self.arrival.unpark_all()

    def stop_tools(self) -> None:
        for scope in self.calls.values():
            scope.cancel()

    async def ready(self) -> None:
        await trio.lowlevel.checkpoint()
        while not self.events:
            if self.error:
                raise self.error
            await self.arrival.park()

    async def receive(self) -> TurnEvent:
        await self.ready()
        if isinstance(event := self.events.popleft(), Error):
            raise TurnwardError(event.code, event.message)
        return event


MAX_UNREAD_EVENTS = 100_000
RECONNECT_FOR = 60.0
"""As long as a gateway keeps a detached turn by default."""


class _History(Struct):
    messages: list[Message]


class Client(Api):
    """A gateway's turns, for a Trio program. It is made by `connect`. Tools that are functions run here."""

    def __init__(self, address: Address, nursery: trio.Nursery, reconnect_s: float) -> None:
        self._address = address
        self._turns = _Turns(address, nursery, reconnect_s)

    def resume(self, turn: str, session: str, after: int = -1) -> AbstractAsyncContextManager[TurnHandle]:
        """Take up a turn that was started with `detach=True`, from the event after `seq` `after`."""
        return self._turns.follow(Resume(turn=turn, session=session, after=after), {}, None)

    async def messages(self, session: str) -> list[Message]:
        """What the session remembers."""
        history: _History = codec.decode(await self._address.request("GET", _path(session)), _History)
        return history.messages

    async def replace_messages(self, session: str, messages: Sequence[Message | Mapping[str, Any]]) -> None:
        """Make these the session's history. It is refused while a turn is adding to it."""
        await self._address.request("PUT", _path(session), {"messages": messages})

    async def delete_messages(self, session: str) -> None:
        """Stop the session's turn, and remove its history and its hits."""
        await self._address.request("DELETE", _path(session))

    def _open(self, command: Opening, caller: Caller) -> AbstractAsyncContextManager[TurnHandle]:
        if caller.route:
            raise TurnwardError("bad_message", "A network client may choose the model, but not the route.")
        if caller.checks or caller.finder:
            raise TurnwardError("bad_message", "A network client names checks and markers, not functions.")
        tools = {tool.spec.name: tool for tool in map(FunctionTool, caller.tools)}
        if isinstance(command, Start):
            command.tools += [msgspec.to_builtins(tool.spec) for tool in tools.values()]
        output = None if caller.output_type is None else output_shape(caller.output_type)
        return self._turns.follow(command, tools, output)


def _path(session: str) -> str:
    return f"/api/sessions/{quote(session, safe='').replace('.', '%2E')}/messages"


class _Turns:
    """The turns that one client follows, over its one connection."""

    def __init__(self, address: Address, nursery: trio.Nursery, reconnect_s: float) -> None:
        self.connection = ReconnectingSocket(address, self, reconnect_s)
        self._nursery = nursery
        self._resumes = reconnect_s > 0
        self._followed: dict[tuple[str | None, str | None], RemoteTurn] = {}

    @asynccontextmanager
    async def follow(
        self, command: Addressed, tools: Mapping[str, FunctionTool], output: Shape | None
    ) -> AsyncIterator[TurnHandle]:
        key = (command.session, command.turn)
        turn = RemoteTurn(command, tools, output)
        if self._followed.setdefault(key, turn) is not turn:
            raise TurnwardError("duplicate_turn", "This client already has an open turn of that name.")
        handle = TurnHandle(command, turn.receive, partial(self._tell, turn))
        try:
            self.connection.send(command)
            if isinstance(command, Opening):
                await turn.ready()  # A refusal raises here, as it does when embedded.
            yield handle
        finally:
            turn.stop_tools()
            if not turn.detached:
                with trio.move_on_after(TIMEOUT, shield=True), suppress(TurnwardError):
                    if not turn.over:
                        handle.cancel()
                    while not turn.over:
                        await turn.arrival.park()
            handle.ended = turn.ended
            del self._followed[key]
            turn.stop_tools()
            with trio.CancelScope(shield=True):
                while turn.running_tools:
                    await turn.arrival.park()

    def heard(self, frame: str | bytes) -> None:
        with suppress(TurnwardError):  # An event of a kind that is newer than this client.
            self._dispatch(codec.decode(frame, TurnEvent | Error, binary=True))

    def dropped(self, why: str) -> None:
        for turn in [turn for turn in self._followed.values() if not turn.over]:
            if not (self._resumes and turn.detached and turn.session):
                turn.fail("disconnected", why)
                continue
            turn.started = False  # So that a refusal of the resume ends it.
            self.connection.send(Resume(turn=turn.turn, session=turn.session, after=turn.after))
            for command in list(turn.unconfirmed.values()):
                self._tell(turn, command)

    def given_up(self, why: str) -> None:
        for turn in self._followed.values():
            turn.fail("disconnected", why)

    def can_wait(self) -> bool:
        return any(turn.detached and not turn.over for turn in self._followed.values())

    def _tell(self, turn: RemoteTurn, command: Addressed) -> None:
        turn.note_sent(command)
        self.connection.send(replace(command, session=turn.session) if turn.detached else command)

    def _dispatch(self, event: TurnEvent | Error) -> None:
        turn = self._followed.get((event.session, event.turn)) or self._followed.get((None, event.turn))
        if turn is None or turn.error:
            return
        if isinstance(event, Error) and (not turn.started or event.code in ("cannot_resume", "superseded")):
            return turn.fail(event.code, event.message)
        if not isinstance(event, Error):
            if event.seq != turn.after + 1:  # It was on its way to an earlier hold of ours on this turn.
                return
            turn.after = event.seq
            turn.session = turn.session or event.session
        turn.started = True
        if len(turn.events) >= MAX_UNREAD_EVENTS:
            self._tell(turn, Cancel(turn=turn.turn, session=event.session))
            return turn.fail("stalled", f"{MAX_UNREAD_EVENTS} events went unread, so the turn was cancelled.")
        match event:
            case ToolCalled(name=name) if name in turn.tools:
                turn.calls[event.id] = trio.CancelScope()
                turn.running_tools += 1
                self._nursery.start_soon(self._run_tool, turn, event, turn.calls[event.id])
            case ToolReturned():
                turn.unconfirmed.pop(event.id, None)
                turn.calls.pop(event.id, trio.CancelScope()).cancel()
            case Ended():
                turn.end(event)
        turn.events.append(event)
        turn.arrival.unpark_all()

    async def _run_tool(self, turn: RemoteTurn, call: ToolCalled, scope: trio.CancelScope) -> None:
        result = ToolResult(turn=call.turn, session=call.session, id=call.id)
        with scope:
            try:
                result.content = await turn.tools[call.name].call(call.arguments)
            except Exception as error:
                result.error = True
                result.fatal = isinstance(worst_leaf(error), FatalToolError)
                result.content = str(worst_leaf(error)) if result.fatal else error_text(error)
            finally:
                turn.running_tools -= 1
                turn.arrival.unpark_all()
            try:
                self._tell(turn, result)
            except TurnwardError as error:
                turn.fail(error.code, str(error))


@asynccontextmanager
async def connect(
    url: str = DEFAULT_URL, *, token: TokenSource = None, reconnect_s: float = RECONNECT_FOR
) -> AsyncIterator[Client]:
    """Connect to the gateway at `url`. Detached turns resume after a drop of up to `reconnect_s` seconds."""
    async with background() as nursery:
        client = Client(Address(url, token), nursery, reconnect_s)
        await nursery.start(client._turns.connection.run)
        try:
            yield client
        finally:
            with trio.move_on_after(TIMEOUT):
                await client._turns.connection.aclose()
