"""Tool calls from their fragments, which servers number and label in every way."""

import re
from contextlib import suppress

import msgspec
from msgspec import Raw, Struct

from turnward.protocol import codec
from turnward.protocol.conversation import ToolUse
from turnward.protocol.errors import TurnwardError
from turnward.protocol.formats.base import Part, drop_none, without
from turnward.protocol.message import Opaque

_MARKS = re.compile(rb'\\.|["{}]', re.DOTALL)
_NESTING = {b"{": 1, b"}": -1}


class _Function(Struct):
    name: str | None = None
    arguments: str | Opaque | None = None


class _Fragment(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Open:
    """A call whose arguments are arriving. Each byte is scanned once to learn whether they have closed."""

    def __init__(self, call: ToolUse) -> None:
        self.call = call
        self.arguments = bytearray()
        self._scanned = 0
        self._depth = 0
        self._in_string = False

    def has_closed(self) -> bool:
        for mark in _MARKS.finditer(self.arguments, self._scanned):
            self._scanned = mark.end()
            if mark[0] == b'"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += _NESTING.get(mark[0], 0)
        if not self.arguments.endswith(b"\\"):  # Otherwise what it escapes is still to come.
            self._scanned = len(self.arguments)
        return self._depth == 0 and not self._in_string


class Fragments:
    """Puts tool calls together from their fragments, which servers number and label in every way."""

    def __init__(self) -> None:
        self._open: dict[int | None, _Open] = {}
        self._count = 0

    def all_whole(self) -> bool:
        return all(_is_json(held.arguments) for held in self._open.values())

    def add(self, fields: Opaque) -> Part:
        fragment = msgspec.convert(fields, _Fragment)
        function = fragment.function or _Function()
        text = function.arguments
        if isinstance(text, dict):
            text = msgspec.json.encode(text).decode()
        held = self._open.get(fragment.index)
        if not held or _starts_another(fragment, text or "", held):
            held = _Open(ToolUse(id=f"call_{self._count}", name="", origin="chat"))
            self._open[fragment.index] = held
            self._open[None] = held  # A fragment with no index belongs to the latest call.
            self._count += 1
        call = held.call
        call.id = fragment.id or call.id
        call.name = function.name or call.name
        call.native |= drop_none(**without(fields, "index", "id", "type", "function"))
        held.arguments.extend((text or "").encode())
        return Part(call, text or "")


def _starts_another(fragment: _Fragment, text: str, held: _Open) -> bool:
    """Gemini sends no index, and some servers give every call the same one, or every fragment a new id."""
    new_id = bool(fragment.id) and fragment.id != held.call.id
    if fragment.index is None and fragment.id:
        return new_id
    if not (fragment.function and fragment.function.name):
        return False
    if not (new_id or fragment.index is None or text.lstrip().startswith("{")):
        return False
    return held.arguments[-64:].rstrip().endswith(b"}") and held.has_closed() and _is_json(held.arguments)


def _is_json(text: bytearray) -> bool:
    with suppress(TurnwardError):
        return bool(codec.decode(text, Raw))
    return False
