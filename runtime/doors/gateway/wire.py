"""The socket under a WebSocket."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import trio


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
