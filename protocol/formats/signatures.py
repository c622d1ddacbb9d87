"""What a server must get back with a reply, carried through a client in the signature field of a thought.

A seal holds another format's signature, the asides that a signature is bound to, or the signatures of
calls. The client keeps it, so it holds through a restart and on any worker. It is not secret, and it is
not trusted: it can say nothing that its client could not have written into the request itself.
"""

import base64
import re
from contextlib import suppress
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from turnward.protocol import codec
from turnward.protocol.codec import drop_none, require_few_values
from turnward.protocol.conversation import AnyBlock, Aside, Completion, Entry, Text, Thought, ToolUse
from turnward.protocol.errors import TurnwardError
from turnward.protocol.formats.call_ids import plain_id
from turnward.protocol.message import Opaque
from turnward.protocol.settings import FormatName

PREFIX = "turnward.sealed."
MAX_ASIDES = 16
"""Of one reply. We give it at most four."""
_SEALS = re.compile(re.escape(PREFIX).encode() + rb"((?:[A-Za-z0-9+/]{4})*+)")
_CALLS = "calls"
"""In the `native` of a thought that only carries them, what each call must come back with, by its id."""


class Seal(Struct, omit_defaults=True):
    """A thought without its text, and what the model had been told before it."""

    origin: FormatName | None = None
    native: Opaque = {}
    cut: bool = False
    asides: Annotated[list[Aside], Meta(max_length=MAX_ASIDES)] = []

    def thought(self, text: str = "") -> Thought:
        return Thought(text=text, origin=self.origin, native=self.native, cut=self.cut)


def needs_a_seal(block: AnyBlock, reply: Completion, client: FormatName) -> bool:
    """Whether it is a thought that the server would refuse, if it came back as the server sent it."""
    if not isinstance(block, Thought):
        return False
    if block.origin != client:
        return True
    # A seal would tie the client's conversation to turnward, which is too much to pay for one thought.
    return not reply.forgiving and (block.cut or bool(_asides_before(block, reply)))


def sealed(thought: Thought, reply: Completion) -> str:
    seal = Seal(thought.origin, thought.native, asides=_asides_before(thought, reply))
    if thought.cut:
        seal = Seal(cut=True)
    return PREFIX + base64.b64encode(msgspec.json.encode(seal)).decode()


def _asides_before(thought: Thought, reply: Completion) -> list[Aside]:
    """The first thought of a reply carries them."""
    if not reply.asides:
        return []
    first = next((block for block in reply.blocks if isinstance(block, Thought)), None)
    return reply.asides if thought is first else []


def with_call_seals(blocks: list[AnyBlock]) -> list[AnyBlock]:
    """The blocks, with a thought before the calls if those have signatures, as Gemini's do."""
    signed = [block for block in blocks if isinstance(block, ToolUse) and "extra_content" in block.native]
    if not signed:
        return blocks
    carried = {plain_id(call.id): call.native["extra_content"] for call in signed}
    first = next(place for place, block in enumerate(blocks) if isinstance(block, ToolUse))
    return [*blocks[:first], Thought(origin="chat", native={_CALLS: carried}), *blocks[first:]]


def seal_in(fields: Opaque) -> Seal | None:
    """The seal of a thinking block or a reasoning item. One that is damaged counts as a cut thought's."""
    signature = fields.get("signature") or fields.get("encrypted_content")
    if not (isinstance(signature, str) and signature.startswith(PREFIX)):
        return None
    with suppress(ValueError, TurnwardError):
        opened = base64.b64decode(signature.removeprefix(PREFIX))
        require_few_values(opened)
        seal: Seal = codec.decode(opened, Seal)
        if isinstance(seal.native.get("reasoning_details", []), list):
            return seal
    return Seal(cut=True)


def require_few_sealed_values(body: bytes) -> None:
    """What a request's seals hold is bounded as the request itself is."""
    if len(body) > codec.MAX_VALUES and PREFIX.encode() in body:
        require_few_values(b"".join(map(base64.b64decode, _SEALS.findall(body))))


def last_try(seals: list[Seal | None]) -> tuple[int, list[Aside]]:
    """Where in a reply the try that was delivered begins to think, and what it had been told.

    A stream also has the thoughts and the text of the tries that were abandoned before it.
    """
    told = [(place, seal.asides) for place, seal in enumerate(seals) if seal and seal.asides]
    return told[-1] if told else (0, [])


def unsealed(entry: Entry) -> Entry:
    """A client's copy of a reply, as the server gave it."""
    seals = [seal_in(block.native) if isinstance(block, Thought) else None for block in entry.blocks]
    start, asides = last_try(seals)
    blocks: list[AnyBlock] = []
    of_calls: Opaque = {}
    for place, (block, seal) in enumerate(zip(entry.blocks, seals, strict=True)):
        if place < start and isinstance(block, Thought | Text):
            continue
        if seal and isinstance(seal.native.get(_CALLS), dict):
            of_calls |= seal.native[_CALLS]
        elif seal and not seal.cut:
            blocks.append(seal.thought(block.text))
        elif isinstance(block, ToolUse) and (extra := of_calls.get(plain_id(block.id))):
            blocks.append(replace(block, origin="chat", native=drop_none(extra_content=extra)))
        elif not seal:
            blocks.append(block)
    return replace(entry, blocks=blocks, asides=asides)
