"""A message's number of values, counted before any is built. Its size does not bound that work."""

from turnward.protocol.errors import TurnwardError

MAX_VALUES = 400_000
MAX_OPTION_VALUES = 10_000
MAX_DEPTH = 200
_NOT_MARKS = bytes(set(range(256)) - set(b",[{"))
_FIXED = {0xCA: 4, 0xCB: 8, 0xD4: 2, 0xD5: 3, 0xD6: 5, 0xD7: 9, 0xD8: 17}
_FIXED |= {mark: 1 << mark % 4 for mark in range(0xCC, 0xD4)}
"""By MessagePack's first byte, the bytes that follow."""
_SIZED = {0xC4: 1, 0xC5: 2, 0xC6: 4, 0xC7: 1, 0xC8: 2, 0xC9: 4, 0xD9: 1, 0xDA: 2, 0xDB: 4}
"""By MessagePack's first byte, the width of the length that follows."""
_EXTENSIONS = (0xC7, 0xC8, 0xC9)
"""These have a byte for their type after their length."""


def require_few_values(data: str | bytes, *, binary: bool = False) -> None:
    """Count a message's values before any is built, since its size does not bound that work."""
    if len(data) <= MAX_VALUES:
        return
    if isinstance(data, str):
        data = data.encode(errors="replace")
        binary = False
    too_many = _msgpack_has_too_many(data) if binary else _json_has_too_many(data, MAX_VALUES)
    if too_many:
        raise TurnwardError("too_large", f"The message has over {MAX_VALUES} values.")


def require_few_options(data: bytes) -> None:
    """Options are checked one by one, which costs far more than text of the same size."""
    if _json_has_too_many(data, MAX_OPTION_VALUES):
        raise TurnwardError("too_large", f"`turnward` has over {MAX_OPTION_VALUES} values.")


def require_shallow(value: object, name: str) -> None:
    """For a value that recursive code will walk."""
    level = [value]
    for _ in range(MAX_DEPTH):
        lists = [held for held in level if isinstance(held, list)]
        maps = [held.values() for held in level if isinstance(held, dict)]
        level = [inner for held in (*lists, *maps) for inner in held]
        if not level:
            return
    raise TurnwardError("too_large", f"`{name}` is nested over {MAX_DEPTH} deep.")


def _json_has_too_many(data: bytes, most: int) -> bool:
    if _marks(data) <= most:
        return False
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")  # Marks inside strings are only text.
    if unescaped.count(b'"') > 4 * most:
        return True
    return _marks(b"".join(unescaped.split(b'"')[::2])) > most


def _marks(data: bytes) -> int:
    return len(data.translate(None, _NOT_MARKS))


def _msgpack_has_too_many(data: bytes) -> bool:
    """Each list and map says its length, so a large one is refused unread."""
    at = 0
    values = 0
    for _ in range(2 * MAX_VALUES):
        if at >= len(data) or values > MAX_VALUES:
            return values > MAX_VALUES
        mark = data[at]
        at = at + 1
        if 0x80 <= mark <= 0x9F:
            values += mark % 16
        elif 0xA0 <= mark <= 0xBF:
            at += mark % 32
        elif 0xDC <= mark <= 0xDF:
            width = 4 if mark % 2 else 2
            values = values + int.from_bytes(data[at : at + width])
            at = at + width
        elif width := _SIZED.get(mark, 0):
            at += width + int.from_bytes(data[at : at + width])
            if mark in _EXTENSIONS:
                at += 1
        else:
            at += _FIXED.get(mark, 0)
    return True
