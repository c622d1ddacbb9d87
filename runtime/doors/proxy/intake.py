"""From a client's request to a `forward` command."""

import hashlib
import re
import uuid
from collections.abc import Mapping
from itertools import takewhile
from typing import NamedTuple

import msgspec
from msgspec import Raw

from turnward.protocol import codec
from turnward.protocol.commands import Forward
from turnward.protocol.conversation import Original
from turnward.protocol.errors import TurnwardError
from turnward.protocol.formats import FORMATS
from turnward.protocol.formats.base import given
from turnward.protocol.message import Opaque
from turnward.protocol.settings import FormatName

OPTIONS = {"verify", "auto_verify", "guard", "timeout_ms", "deadline_ms", "max_calls", "max_tokens"}
OPENING_MESSAGES = 16
_SUFFIX = re.compile(r"(.*)\+verify(\d*)")


class Intake(NamedTuple):
    command: Forward
    original: Original
    streamed: bool


def take_in(format: FormatName, body: bytes, headers: Mapping[str, str]) -> Intake:
    original = Original(format, codec.decode(body, dict[str, Raw]), {})
    FORMATS[format].admit(original)
    options, model = given(original, "turnward", Opaque) or {}, given(original, "model", str)
    original.fields.pop("turnward", None)
    if unknown := options.keys() - OPTIONS:
        message = f"`turnward` has no option `{min(unknown)[:80]}`. It has: {', '.join(sorted(OPTIONS))}."
        raise TurnwardError("bad_message", message)
    if suffix := _SUFFIX.fullmatch(model or ""):
        model = suffix[1]
        options.setdefault("verify", {"n": int(suffix[2][:9])} if suffix[2] else True)
    session = headers.get("x-turnward-session") or _session_of(original)
    fields = {"turn": uuid.uuid4().hex[:12], "session": session, "model": model or None}
    command = codec.validated(options | fields, Forward)
    command.original = original
    return Intake(command, original, bool(given(original, "stream", bool)))


def _session_of(original: Original) -> str:
    """By what the user opened with. Not the system prompt, into which many agents write the time."""
    entries = FORMATS[original.format].entries(original, slice(OPENING_MESSAGES))
    opening = takewhile(lambda entry: entry.role != "assistant", entries)
    said = [entry.blocks for entry in opening if entry.role == "user"]
    return "chat-" + hashlib.sha256(msgspec.json.encode([given(original, "user"), said])).hexdigest()[:12]
