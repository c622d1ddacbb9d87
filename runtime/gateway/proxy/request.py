"""From a chat completion request to a `start` command."""

import hashlib
import re
import uuid
from itertools import takewhile
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from turnward.protocol import codec
from turnward.protocol.chat import Message, Opaque
from turnward.protocol.commands import Start
from turnward.protocol.errors import TurnwardError
from turnward.runtime.job import Relay

OPTIONS = {"verify", "auto_verify", "guard", "timeout_ms", "deadline_ms", "max_calls", "max_tokens"}
_SUFFIX = re.compile(r"(.*)\+verify(\d*)")


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Known(Struct):
    """The fields that we must understand. They are passed on as they came, like all the others."""

    messages: list[Message]
    model: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    n: int | None = None
    user: Any = None
    tools: list[Opaque] | None = None
    functions: list[Any] | None = None
    modalities: list[str] | None = None
    turnward: Opaque | None = None


class Asked(NamedTuple):
    command: Start
    relay: Relay
    wants_usage: bool


def parse(content: bytes, session: str | None) -> Asked:
    body = codec.decode(content, Opaque)
    known = codec.decode(content, _Known)
    _refuse_unsupported(known)
    options, model = dict(known.turnward or {}), known.model
    if unknown := options.keys() - OPTIONS:
        message = f"`turnward` has no option `{min(unknown)[:80]}`. It has: {', '.join(sorted(OPTIONS))}."
        raise TurnwardError("bad_message", message)
    if suffix := _SUFFIX.fullmatch(model or ""):
        model = suffix[1]
        options.setdefault("verify", {"n": int(suffix[2][:9])} if suffix[2] else True)
    fields = {
        "turn": uuid.uuid4().hex[:12],
        "session": session or _conversation(known),
        "model": model or None,
    }
    command = codec.validated({**options, **fields, "messages": known.messages}, Start)
    body.pop("turnward", None)
    wants_usage = bool(known.stream_options and known.stream_options.include_usage)
    return Asked(command, Relay(body, bool(known.stream)), wants_usage)


def _refuse_unsupported(known: _Known) -> None:
    for asked, why in [
        (
            known.n not in (None, 1),
            'an `n` other than 1. For the best of n, send {"turnward": {"verify": {"n": 3}}}',
        ),
        (known.functions, "`functions`. Use `tools`"),
        (any(tool.get("type") == "custom" for tool in known.tools or ()), "custom `tools`, only functions"),
        ("audio" in (known.modalities or ()), "audio in `modalities`"),
    ]:
        if asked:
            raise TurnwardError("unsupported", f"The proxy cannot honour {why}.")


def _conversation(known: _Known) -> str:
    """What the user opened with. Not the system prompt, into which many agents write the time."""
    opening = takewhile(lambda message: message.role != "assistant", known.messages)
    said = [message.content for message in opening if message.role == "user"]
    return "chat-" + hashlib.sha256(msgspec.json.encode([known.user, said])).hexdigest()[:12]
