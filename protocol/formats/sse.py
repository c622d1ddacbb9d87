"""Server-sent events, split as bytes: splitting text would also cut JSON at U+2028 and U+0085."""

import msgspec
from msgspec import Raw

from turnward.protocol.errors import TurnwardError

MAX_EVENT_BYTES = 16 * 2**20
_skim = msgspec.json.Decoder(Raw).decode


class SseParser:
    """Splits a stream into events.

    Some servers omit the blank line, so data that is whole JSON is an event.
    """

    def __init__(self) -> None:
        self._partial = bytearray()
        self._data = bytearray()
        self._name = ""
        self._after_return = False

    def feed(self, data: bytes) -> list[tuple[str, bytes]]:
        """The name and data of each event."""
        events = []
        for line in self._lines(data):
            field, _, value = line.partition(b":")
            if field in (b"data", b"\xef\xbb\xbfdata"):
                value = value.strip()
                if self._data or not _is_whole(value):
                    self._data += value
                else:
                    events.append((self._name, value))
            elif field == b"event":
                self._name = value.strip().decode(errors="replace")
            elif field == b"error":  # Older llama.cpp builds.
                events.append(("error", b'{"error":%b}' % value))
            elif not line:
                if self._data:
                    events.append((self._name, bytes(self._data)))
                    self._data.clear()
                self._name = ""
        if len(self._partial) + len(self._data) > MAX_EVENT_BYTES:
            raise TurnwardError("bad_response", f"The server sent an event of over {MAX_EVENT_BYTES} bytes.")
        return events

    def _lines(self, data: bytes) -> list[bytes]:
        if self._after_return:
            data = data.removeprefix(b"\n")
        self._after_return = data.endswith(b"\r")
        lines = data.splitlines()
        rest = b"" if not data or data.endswith((b"\n", b"\r")) else lines.pop()
        if lines and self._partial:
            lines[0] = bytes(self._partial) + lines[0]
            self._partial.clear()
        self._partial += rest
        return lines


def _is_whole(data: bytes) -> bool:
    try:
        _skim(data)
    except (msgspec.DecodeError, RecursionError):
        return data == b"[DONE]"
    return True


def sse_event(data: object, name: str = "") -> bytes:
    """One event of a stream of ours. Data that is bytes is taken as JSON already."""
    encoded = data if isinstance(data, bytes) else msgspec.json.encode(data)
    if name:
        return b"event: %b\ndata: %b\n\n" % (name.encode(), encoded)
    return b"data: %b\n\n" % encoded
