"""One WebSocket client: a reader that never waits on a turn, and one writer outside every turn."""

import re
import socket
import time
import uuid
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import msgspec
import trio
from trio_websocket import ConnectionClosed, WebSocketConnection

from turnward.actors.kernel.turn import failure_from
from turnward.protocol import codec
from turnward.protocol.codec import drop_none, require_few_values
from turnward.protocol.commands import (
    Addressed,
    Authorize,
    Cancel,
    Command,
    Name,
    Opening,
    Ping,
    Resume,
    Start,
    Step,
    ToolResult,
)
from turnward.protocol.errors import TurnwardError
from turnward.protocol.events import Authorized, Error, Pong, TurnEvent
from turnward.protocol.tenancy import Grant, TurnKey
from turnward.runtime.cluster.leases import AttachedLease, Lease, without_values
from turnward.runtime.core.conversations import adds_to_history
from turnward.runtime.core.services import Sessions, Turns
from turnward.runtime.core.tenants import Tenants
from turnward.runtime.flows.live import Caller

MAX_UNREAD_ANSWERS = 4_096
_SURROGATES = re.compile(r"\\u(?:(?P<pair>d[89ab]\w\w\\ud[c-f]\w\w)|d[89a-f]\w\w)", re.IGNORECASE)


class _Address(msgspec.Struct):
    turn: Name | None = None
    session: Name | None = None
    tenant: Name | None = None


class _Held(NamedTuple):
    """A turn that the connection holds, and the tenant that its command named."""

    key: TurnKey
    named_tenant: str | None


_Answer = Error | Pong | Authorized


class Connection:
    """One client's commands and the turns that it holds."""

    def __init__(
        self,
        turns: Turns,
        sessions: Sessions,
        tenants: Tenants,
        grant: Grant,
        socket: WebSocketConnection,
    ) -> None:
        self._turns = turns
        self._sessions = sessions
        self._tokens = tenants.tokens
        self._revocations = tenants.revocations
        self._grant = grant
        self._socket = socket
        self._limits = turns.settings().limits
        self._has_own_history = False
        self._binary = socket.subprotocol == codec.MSGPACK_SUBPROTOCOL
        self._session = uuid.uuid4().hex[:12]
        self._leases: dict[Lease, _Held] = {}
        """A turn counts against the connection until its `ended` is on its way."""
        self._ready: deque[Lease | _Answer] = deque()
        self._unread_answers = 0
        self._closing = False
        self._writer = trio.lowlevel.ParkingLot()

    async def serve(self, nursery: trio.Nursery) -> None:
        """Read commands until the client leaves. `nursery` is this connection's own, and ends with it."""
        nursery.start_soon(self._write, nursery.cancel_scope)
        nursery.start_soon(self._ping)
        try:
            await self._read()
        finally:
            while self._leases:
                lease, _ = self._leases.popitem()
                lease.release()
            if self._has_own_history:
                self._sessions.forget(self._grant.session_of(None, self._session))

    def close(self) -> None:
        """Send what is left, then say goodbye."""
        self._closing = True
        self._writer.unpark()

    async def _read(self) -> None:
        with suppress(ConnectionClosed):
            while self._unread_answers < MAX_UNREAD_ANSWERS:
                self._take(await self._socket.get_message())

    def _take(self, frame: str | bytes) -> None:
        try:
            # trio-websocket counts a text frame in characters.
            if isinstance(frame, str) and len(frame.encode()) > self._limits.message_bytes:
                raise TurnwardError("too_large", f"The message is over {self._limits.message_bytes} bytes.")
            require_few_values(frame, binary=self._binary)
            command = codec.decode(frame, Command | Ping | Authorize, binary=self._binary)
            if isinstance(command, Ping):
                return self._notify(Pong())
            if isinstance(command, Authorize):
                return self._notify(self._authorize(command.token))
            if isinstance(command, Start) and self._grant.preset:  # Decoding hides a field at its default.
                fields = codec.decode(frame, dict[str, object], binary=self._binary)
                self._grant.require_fields(drop_none(**fields))
            if isinstance(command, ToolResult) and not isinstance(command.content, str):
                # As text, since it may cross nodes.
                command.content = codec.packed(command.content, msgspec.json.encode).decode()
            self._obey(command)
        except Exception as raised:  # One command, whatever it raises, must not end the connection's turns.
            failure = failure_from(raised)
            address = self._address_in(frame)
            message = failure.message[:1_000]
            self._notify(
                Error(failure.code, message, address.turn, address.session, failure.wait, address.tenant)
            )

    def _authorize(self, token: str | None) -> Authorized:
        error = None
        try:
            if token is not None:
                self._renew(token)
            self._revocations.require_current(self._grant)
        except TurnwardError as refusal:
            error = refusal.failure
        grant = self._grant
        expires_in_s = grant.expires - time.time() if grant.tenant else None
        return Authorized(grant.session, grant.preset, expires_in_s, error)

    def _renew(self, token: str) -> None:
        if not (renewed := self._tokens.read(token)):
            raise TurnwardError("unauthorized", "That is no tenant's token of this gateway.")
        self._grant.require_same_holder(renewed)
        self._revocations.require_current(renewed)
        self._grant = renewed

    def _address_in(self, frame: str | bytes) -> _Address:
        """Whom a refusal is for. Half of a surrogate pair would make even that unreadable."""
        if isinstance(frame, str):
            frame = _SURROGATES.sub(lambda found: found[0] if found["pair"] else r"\ufffd", frame)
        with suppress(TurnwardError):
            address: _Address = codec.decode(frame, _Address, binary=self._binary)
            return address
        return _Address()

    def _obey(self, command: Command) -> None:
        grant = self._grant.acting_for(command.tenant)
        if isinstance(command, Opening | Resume):
            self._revocations.require_current(grant)
        else:  # Turns that are running may be seen to their end with a token that has since expired.
            self._revocations.require_unrevoked(grant)
        grant.require_command(command)
        key = TurnKey(grant.session_of(self._named_session(command), self._session), command.turn)
        most = self._limits.turns_per_connection
        if isinstance(command, Opening | Resume) and len(self._leases) >= most:
            raise TurnwardError("busy", f"This connection has {most} turns (limits.turns_per_connection).")
        if isinstance(command, Opening):
            self._launch(command, key, grant)
        elif isinstance(command, Resume):
            self._resume(command, key, grant)
        else:
            self._deliver(command, key, grant)

    def _named_session(self, command: Addressed) -> str | None:
        """None means the connection's own."""
        return command.session or self._grant.session

    def _launch(self, command: Opening, key: TurnKey, grant: Grant) -> None:
        turns = self._turns
        if not turns.replaces_one(command, key.session):
            turns.require_room()
        outlet = turns.outlet_for(command, key.session)
        live = turns.launch(command, key.session, Caller(grant=grant), outlet)
        if adds_to_history(command) and not self._named_session(command):
            self._has_own_history = True
        hold = turns.detached.keep if command.detach else AttachedLease
        self._leases[hold(live, outlet, self._notify)] = _Held(key, command.tenant)

    def _resume(self, command: Resume, key: TurnKey, grant: Grant) -> None:
        resumed = self._turns.detached.resume(key, command.after, grant, self._notify)
        for earlier in self._leases_on(key):
            del self._leases[earlier]  # It is our own, and its `superseded` would end the new hold.
            earlier.release()
        self._leases[resumed] = _Held(key, command.tenant)

    def _deliver(self, command: Command, key: TurnKey, grant: Grant) -> None:
        """To the turn, wherever it runs.

        A cancel or a result that crosses its end is harmless, and not refused.
        """
        named = self._named_session(command)
        if live := self._turns.live.get(key):
            if not isinstance(command, Cancel):
                grant.require_turn_of(live.grant)
            self._turns.deliver(key.session, command)
        elif isinstance(command, Cancel) and named:
            self._turns.cancel(key, command.keep, grant)
        elif isinstance(command, Cancel) and command.keep is not None and self._has_own_history:
            self._turns.deliver(key.session, command)
        elif leases := self._leases_on(key):
            leases[0].deliver(command)
        elif not named and any(
            held.key.name == key.name and held.key.session.tenant == grant.tenant
            for held in self._leases.values()
        ):
            raise TurnwardError("unknown_turn", "That turn was started in a named session: give `session`.")
        elif isinstance(command, Step):
            raise TurnwardError("unknown_turn", "No turn of that name is running.")

    def _leases_on(self, key: TurnKey) -> list[Lease]:
        return [lease for lease, held in self._leases.items() if held.key == key]

    def _notify(self, item: Lease | _Answer) -> None:
        if isinstance(item, _Answer):
            self._unread_answers += 1
        self._ready.append(item)
        self._writer.unpark()

    async def _write(self, connection: trio.CancelScope) -> None:
        """No turn can cancel a send here: half a frame would corrupt the stream for all of them."""
        with suppress(ConnectionClosed):
            while self._ready or not self._closing:
                if not self._ready:
                    await self._writer.park()
                    continue
                for message in self._messages(self._ready.popleft()):
                    await self._socket.send_message(self._encoded(message))
            await self._socket.aclose(1001, "The gateway is shutting down.")
        connection.cancel()

    def _encoded(self, message: TurnEvent | _Answer) -> str | bytes:
        try:
            return codec.encode(message, binary=self._binary)
        except TurnwardError:
            return codec.encode(without_values(message), binary=self._binary)

    def _messages(self, item: Lease | _Answer) -> Sequence[TurnEvent | _Answer]:
        if isinstance(item, _Answer):
            self._unread_answers -= 1
            return [item]
        if not (held := self._leases.get(item)):
            return []
        messages = item.take()
        for message in messages:
            message.tenant = held.named_tenant
        if item.finished:
            del self._leases[item]
            item.release()
        return messages

    async def _ping(self) -> None:
        with suppress(ConnectionClosed):
            while True:
                await trio.sleep(self._limits.heartbeat_ms / 1000)
                await self._socket.ping()


class Wire(trio.abc.Stream):
    """The socket under a WebSocket.

    It replays the handshake that the door read, and notices a lifeless peer.
    """

    def __init__(
        self, stream: trio.SocketStream, plain: socket.socket, replay: bytes, silent_seconds: float
    ) -> None:
        self.alive = trio.CancelScope(deadline=trio.current_time() + silent_seconds)
        """Cancelled once the peer has neither sent nor read for `silent_seconds` seconds."""
        self._stream = stream
        self._plain = plain
        self._replay = replay
        self._silent_seconds = silent_seconds
        self._between_frames = False

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        data = self._replay or await self._stream.receive_some(max_bytes)
        self._replay = b""
        self._revive()
        return data

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        """Yields only if it must wait. Its one caller has just yielded, for trio-websocket's lock."""
        unsent = memoryview(data)
        self._between_frames = False
        while unsent:
            try:
                unsent = unsent[self._plain.send(unsent) :]
            except BlockingIOError:
                await self.wait_send_all_might_not_block()
                self._revive()  # The peer is reading. Its pong may be far behind.
            except OSError as error:
                raise trio.BrokenResourceError from error
        self._between_frames = data[:1] != b"\x88"  # Nothing may follow a Close frame.

    def farewell(self, code: int) -> None:
        """Say why the connection is being failed, if that takes no waiting."""
        if self._between_frames:
            self._between_frames = False
            with suppress(OSError):
                self._plain.send(b"\x88\x02" + code.to_bytes(2))

    async def wait_send_all_might_not_block(self) -> None:
        await self._stream.wait_send_all_might_not_block()

    async def aclose(self) -> None:
        """The socket is the server's to close, which lingers so that a last frame is not lost."""
        await trio.lowlevel.checkpoint()

    def _revive(self) -> None:
        self.alive.deadline = trio.current_time() + self._silent_seconds


@contextmanager
def open_wire(stream: trio.SocketStream, replay: bytes, silent_seconds: float) -> Iterator[Wire]:
    plain = socket.socket(fileno=stream.socket.fileno())
    try:
        plain.setblocking(False)
        wire = Wire(stream, plain, replay, silent_seconds)
        yield wire
        if wire.alive.cancelled_caught:
            wire.farewell(1011)
    finally:
        plain.detach()  # The descriptor was only borrowed.
