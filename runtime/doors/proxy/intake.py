"""Reads a proxy client's request, and makes a `forward` command of it."""

import hashlib
import re
import uuid
from dataclasses import dataclass

import msgspec
from msgspec import Raw
from starlette.requests import Request

from turnward.actors.guard.steps.harnesses import asks_for_a_summary, is_a_summary
from turnward.protocol import codec
from turnward.protocol.codec import drop_none, patched, require_few_options
from turnward.protocol.commands import Forward
from turnward.protocol.conversation import ModelRequest, Original
from turnward.protocol.errors import TurnwardError
from turnward.protocol.formats import FORMATS, opening_of
from turnward.protocol.formats.base import converted, field_of
from turnward.protocol.formats.signatures import require_few_sealed_values
from turnward.protocol.message import Opaque
from turnward.protocol.options import TO_PROXY, offered
from turnward.protocol.settings import EndingName, FormatName, ProxySettings
from turnward.protocol.tenancy import Grant, SessionKey
from turnward.runtime.state.aliases import Aliases

_SESSION_HEADERS = (
    "x-turnward-session",
    "x-claude-code-session-id",
    "x-deepseek-harness-session-id",
    "thread-id",
    "x-session-affinity",
)
OPTIONS = {"ending", *offered(Forward, TO_PROXY)}
"""The keys of a request's `turnward` field."""
_REPLY_TAIL = 8_192
_SUFFIX = re.compile(r"(.*)\+verify(\d*)")


@dataclass
class Intake:
    """The command of one request, and what is needed to write its reply."""

    command: Forward
    original: Original
    session: SessionKey
    streamed: bool
    ending: EndingName
    last_reply: str | None
    """The end of it, if the request may be asking for it to go on."""
    is_for_a_summary: bool
    """The client is compacting its history."""

    def let_go(self) -> None:
        format = FORMATS[self.original.format]
        self.original.let_go(format.history, format.writer_needs)


def original_of(format: FormatName, body: bytes, request: Request, proxy: ProxySettings) -> Original:
    require_few_sealed_values(body)
    headers = {name: ",".join(request.headers.getlist(name)) for name in request.headers}
    return Original(format, codec.decode(body, dict[str, Raw]), headers, request.url.query, proxy.drop)


async def name_as_the_server_does(original: Original, aliases: Aliases) -> None:
    """Have `previous_response_id` name the response that was delivered under that id."""
    if original.format == "responses" and (given := field_of(original, "previous_response_id", str)):
        original.fields["previous_response_id"] = Raw(msgspec.json.encode(await aliases.real(given)))


def take_in(original: Original, proxy: ProxySettings, grant: Grant) -> Intake:
    format = original.format
    FORMATS[format].admit(original)
    require_few_options(bytes(original.fields.get("turnward", b"")))
    options = field_of(original, "turnward", Opaque) or {}
    model = field_of(original, "model", str)
    original.fields.pop("turnward", None)
    options |= converted(options.pop("proxy", {}), Opaque, "turnward.proxy")
    if unknown := options.keys() - OPTIONS:
        message = f"`turnward` has no option `{min(unknown)[:80]}`. It has: {', '.join(sorted(OPTIONS))}."
        raise TurnwardError("bad_message", message)
    if suffix := _SUFFIX.fullmatch(model or ""):
        model = suffix[1]
        options.setdefault("verify", {"n": int(suffix[2][:9])} if suffix[2] else True)
    ending = patched(proxy, drop_none(ending=options.pop("ending", None))).ending
    ours, *theirs = [_as_utf_8(original.headers.get(name, "")) for name in _SESSION_HEADERS]
    session = ours or grant.session or next(filter(None, theirs), None) or _session_of(original)
    fields = {"turn": uuid.uuid4().hex[:12], "session": session, "model": model or None}
    fields["traceparent"] = original.headers.get("traceparent", "")[:200] or None
    command = codec.validated(options | fields, Forward)
    command.original = original
    return Intake(
        command,
        original,
        grant.session_of(command.session),
        bool(field_of(original, "stream", bool)),
        ending or ("length" if format == "chat" else "notice"),
        _last_reply(original),
        asks_for_a_summary(ModelRequest(original=original)),
    )


def _as_utf_8(header: str) -> str:
    """Headers are read as Latin-1. Most clients write UTF-8, but a browser does write Latin-1."""
    try:
        return header.encode("latin-1").decode()
    except UnicodeDecodeError:
        return header


def _last_reply(original: Original) -> str | None:
    last = FORMATS[original.format].entries(original, slice(-3, None))[-2:]
    replies = (entry for entry in last if entry.role == "assistant" and not entry.calls)
    return next((entry.text[-_REPLY_TAIL:] for entry in replies), None)


def _session_of(original: Original) -> str:
    """A session's name, by what the user opened with.

    Not by the system prompt, which often holds the time, nor by a summary that follows the user's words.
    """
    opening = [entry for entry in opening_of(ModelRequest(original=original)) if entry.role == "user"]
    own = [entry for entry in opening if not is_a_summary(entry)]
    said = [entry.blocks for entry in own or opening]
    return "chat-" + hashlib.sha256(msgspec.json.encode([field_of(original, "user"), said])).hexdigest()[:12]
