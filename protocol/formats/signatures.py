"""A thought's signature, carried through a client of another format in that format's own opaque field."""

import base64
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from turnward.protocol import codec
from turnward.protocol.codec import without
from turnward.protocol.conversation import Thought
from turnward.protocol.errors import TurnwardError

PREFIX = "turnward.sealed."


def as_signature(thought: Thought) -> str:
    """What only the thought's own format understands, as a string for another format's signature field."""
    if not without(thought.native, "field"):
        return ""
    carried = Thought(origin=thought.origin, native=thought.native)
    return PREFIX + base64.b64encode(msgspec.json.encode(carried)).decode()


def from_signature(thought: Thought, signature: object) -> Thought:
    """The thought that `as_signature` carried, if `signature` is one of ours."""
    if isinstance(signature, str) and signature.startswith(PREFIX):
        with suppress(ValueError, TurnwardError):
            carried: Thought = codec.decode(base64.b64decode(signature.removeprefix(PREFIX)), Thought)
            return replace(carried, text=thought.text)
    return thought
