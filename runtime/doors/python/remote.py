"""The gateway's client, with the same turn interface as the embedded runtime."""

from collections import deque
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from urllib.parse import urlsplit

import msgspec
import trio
from trio_websocket import (
    ConnectionClosed,
    ConnectionRejected,
    WebSocketConnection,
    wrap_client_stream,
)

from turnward.actors.kernel.tasks import background
from turnward.protocol import codec
from turnward.protocol.commands import Addressed, Cancel, Opening, Resume, Start, ToolResult
from turnward.protocol.errors import TurnwardError
from turnward.protocol.events import Ended, Error, ToolCalled, ToolReturned, TurnEvent
from turnward.runtime.agent.functions import FunctionTool, error_text
from turnward.runtime.doors.python.interface import Api, TurnHandle
from turnward.runtime.flows.live import Caller

MAX_UNREAD_EVENTS = 100_000
MAX_UNSENT_COMMANDS = 4_096
MAX_MESSAGE_BYTES = 256 * 2**20
TIMEOUT = 10.0


class _Followed:
    def __init__(self, tools: Mapping[str, FunctionTool], after: int) -> None:
        self.tools, self.after = tools, after
        self.calls: dict[str, trio.CancelScope] = {}
        self.running_tools = 0
        self.started = False
        self.events: deque[TurnEvent | Error] = deque()
        self.error: TurnwardError | None = None
        """Why no more events will come. A refused command that leaves the turn running is in `events`."""
        self.ended: Ended | None = None
        self.arrival = trio.lowlevel.ParkingLot()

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


class Client(Api):
    """Made by `connect`. Tools given as functions run here, in the client."""

    def __init__(self, socket: WebSocketConnection, nursery: trio.Nursery) -> None:
        self._socket, self._nursery = socket, nursery
        self._inboxes: dict[tuple[str | None, str | None], _Followed] = {}
        self._unsent, outbox = trio.open_memory_channel[bytes](MAX_UNSENT_COMMANDS)
        nursery.start_soon(self._read)
        self._written = trio.Event()
        nursery.start_soon(self._write, outbox)

    def resume(self, turn: str, session: str, after: int = -1) -> AbstractAsyncContextManager[TurnHandle]:
        """Take up a turn that was started with `detach=True`, from the event after `seq` `after`."""
        return self._follow(Resume(turn=turn, session=session, after=after), {})

    def _open(self, command: Opening, caller: Caller) -> AbstractAsyncContextManager[TurnHandle]:
        if caller.route:
            raise TurnwardError("bad_message", "A network client may choose the model, but not the route.")
        if caller.checks or caller.finder:
            raise TurnwardError("bad_message", "A network client names checks and markers, not functions.")
        tools = {tool.spec.name: tool for tool in map(FunctionTool, caller.tools)}
        if isinstance(command, Start):
            command.tools += [msgspec.to_builtins(tool.spec) for tool in tools.values()]
        return self._follow(command, tools)

    @asynccontextmanager
    async def _follow(
        self, command: Addressed, tools: Mapping[str, FunctionTool]
    ) -> AsyncIterator[TurnHandle]:
        key = command.session, command.turn
        inbox = _Followed(tools, command.after if isinstance(command, Resume) else -1)
        if self._socket.closed:
            raise TurnwardError("disconnected", "The connection to the gateway has closed.")
        if self._inboxes.setdefault(key, inbox) is not inbox:
            raise TurnwardError("duplicate_turn", "This client already has an open turn of that name.")
        handle = TurnHandle(command, inbox.receive, self._send)
        try:
            self._send(command)
            if isinstance(command, Opening):
                await inbox.ready()  # A refusal raises here, as it does when embedded.
            yield handle
        finally:
            inbox.stop_tools()
            if isinstance(command, Opening) and not command.detach:
                with trio.move_on_after(TIMEOUT, shield=True), suppress(TurnwardError):
                    if not (inbox.ended or inbox.error):
                        handle.cancel()
                    while not (inbox.ended or inbox.error):
                        await inbox.arrival.park()
            handle.ended = inbox.ended
            del self._inboxes[key]
            inbox.stop_tools()
            with trio.CancelScope(shield=True):
                while inbox.running_tools:
                    await inbox.arrival.park()

    def _send(self, command: Addressed) -> None:
        try:
            self._unsent.send_nowait(codec.packed(command))
        except trio.ClosedResourceError:
            raise TurnwardError("disconnected", "The connection to the gateway has closed.") from None
        except trio.WouldBlock:
            raise TurnwardError("busy", f"{MAX_UNSENT_COMMANDS} commands are waiting to be sent.") from None

    async def _write(self, outbox: trio.MemoryReceiveChannel[bytes]) -> None:
        with suppress(ConnectionClosed):
            async for frame in outbox:
                await self._socket.send_message(frame)
        self._written.set()

    async def _close(self) -> None:
        """What is still unsent may be the cancel of a detached turn, so it goes first."""
        self._unsent.close()
        await self._written.wait()
        await self._socket.aclose()

    async def _read(self) -> None:
        try:
            while True:
                frame = await self._socket.get_message()
                with suppress(TurnwardError):  # An event of a kind that is newer than this client.
                    self._route(codec.decode(frame, TurnEvent | Error, binary=True))
        except ConnectionClosed as closed:
            for inbox in self._inboxes.values():
                inbox.fail("disconnected", f"The connection to the gateway closed: {closed.reason}")

    def _route(self, event: TurnEvent | Error) -> None:
        inbox = self._inboxes.get((event.session, event.turn)) or self._inboxes.get((None, event.turn))
        if inbox is None or inbox.error:
            return
        if isinstance(event, Error) and (not inbox.started or event.code in ("cannot_resume", "superseded")):
            return inbox.fail(event.code, event.message)
        if not isinstance(event, Error):
            if event.seq != inbox.after + 1:  # It was on its way to an earlier hold of ours on this turn.
                return
            inbox.after = event.seq
        inbox.started = True
        if len(inbox.events) >= MAX_UNREAD_EVENTS:
            self._send(Cancel(turn=event.turn or "", session=event.session))
            return inbox.fail(
                "stalled", f"{MAX_UNREAD_EVENTS} events went unread, so the turn was cancelled."
            )
        match event:
            case ToolCalled(name=name) if name in inbox.tools:
                inbox.calls[event.id] = trio.CancelScope()
                inbox.running_tools += 1
                self._nursery.start_soon(self._run_tool, inbox, event, inbox.calls[event.id])
            case ToolReturned() if event.id in inbox.calls:
                inbox.calls.pop(event.id).cancel()
            case Ended():
                inbox.ended = event
                inbox.stop_tools()
        inbox.events.append(event)
        inbox.arrival.unpark_all()

    async def _run_tool(self, inbox: _Followed, call: ToolCalled, scope: trio.CancelScope) -> None:
        with scope:
            try:
                content, failed = await inbox.tools[call.name].call(call.arguments), False
            except Exception as error:
                content, failed = error_text(error), True
            finally:
                inbox.running_tools -= 1
                inbox.arrival.unpark_all()
            self._send(
                ToolResult(turn=call.turn, session=call.session, id=call.id, content=content, error=failed)
            )


@asynccontextmanager
async def connect(url: str = "ws://127.0.0.1:8765", *, token: str | None = None) -> AsyncIterator[Client]:
    """`url` is the gateway's, with `http` or `ws`."""
    parts = urlsplit(url)
    if parts.scheme not in ("ws", "wss", "http", "https") or not parts.hostname:
        raise TurnwardError("bad_setting", f"{url!r} is not a URL such as ws://127.0.0.1:8765.")
    path = parts.path.rstrip("/").removesuffix("/v1/turns") + "/v1/turns"
    headers = [(b"authorization", f"Bearer {token}".encode())] if token else []
    stream: trio.abc.Stream | None = None
    try:
        async with background() as nursery:
            try:
                with trio.fail_after(TIMEOUT):
                    # The stream is ours to close: trio-websocket leaves it open if the peer hangs up first.
                    if parts.scheme in ("wss", "https"):
                        stream = await trio.open_ssl_over_tcp_stream(
                            parts.hostname, parts.port or 443, https_compatible=True
                        )
                    else:
                        stream = await trio.open_tcp_stream(parts.hostname, parts.port or 80)
                    socket = await wrap_client_stream(
                        nursery,
                        stream,
                        parts.netloc,
                        path,
                        subprotocols=[codec.MSGPACK_SUBPROTOCOL],
                        extra_headers=headers,
                        max_message_size=MAX_MESSAGE_BYTES,
                    )
            except (OSError, trio.TooSlowError) as error:
                raise TurnwardError(
                    "cannot_connect", f"Cannot reach {url}: {str(error) or 'no answer'}"
                ) from None
            client = Client(socket, nursery)
            try:
                yield client
            finally:
                with trio.move_on_after(TIMEOUT):
                    await client._close()
    except ConnectionRejected as error:
        said = (error.body or b"").decode(errors="replace")
        raise TurnwardError("refused", f"The gateway answered {error.status_code}: {said}") from None
    finally:
        if stream:
            await trio.aclose_forcefully(stream)
