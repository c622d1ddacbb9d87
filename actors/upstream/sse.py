"""Server-sent events, split as bytes: splitting text would also cut JSON at U+2028 and U+0085."""

from turnward.protocol.errors import TurnwardError

MAX_LINE_BYTES = 16 * 2**20


class SseParser:
    """Model servers put one payload on a line, and some omit the blank line, so none is awaited."""

    def __init__(self) -> None:
        self._partial = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        lines = data.splitlines()
        rest = b"" if not data or data.endswith((b"\n", b"\r")) else lines.pop()
        if lines and self._partial:
            lines[0] = bytes(self._partial) + lines[0]
            self._partial.clear()
        self._partial += rest
        if len(self._partial) > MAX_LINE_BYTES:
            raise TurnwardError("bad_response", f"The server sent a line of over {MAX_LINE_BYTES} bytes.")
        payloads = []
        for line in lines:
            name, _, value = line.partition(b":")
            if name in (b"data", b"\xef\xbb\xbfdata") and (value := value.strip()):
                payloads.append(value)
            elif name == b"error":  # Older llama.cpp builds.
                payloads.append(b'{"error":%b}' % value)
        return payloads
