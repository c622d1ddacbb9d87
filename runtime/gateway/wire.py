"""The socket under a WebSocket."""

import trio

_SLICE = 64 * 2**10


class Wire(trio.abc.Stream):
    """Replays the handshake that the door has read, and notes when the peer last showed life."""

    def __init__(self, stream: trio.SocketStream, replay: bytes) -> None:
        self.alive_at = trio.current_time()
        self._stream, self._replay = stream, replay

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        data, self._replay = self._replay or await self._stream.receive_some(max_bytes), b""
        self.alive_at = trio.current_time()
        return data

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        for at in range(0, len(data), _SLICE):
            began = trio.current_time()
            await self._stream.send_all(data[at : at + _SLICE])
            # A send that had to wait was let through by the peer reading. Its pong may be far behind.
            if (now := trio.current_time()) - began > 0.05:
                self.alive_at = now

    async def wait_send_all_might_not_block(self) -> None:
        await self._stream.wait_send_all_might_not_block()

    async def aclose(self) -> None:
        """The socket is the server's to close, which lingers so that a last frame is not lost."""
        await trio.lowlevel.checkpoint()
