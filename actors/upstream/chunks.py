"""A server's own chunks, which a proxy's client gets in place of our deltas. Pure."""

from typing import Any

import msgspec

from turnward.protocol import codec
from turnward.protocol.chat import Opaque, Stream


def has_content(raw: bytes) -> bool:
    return bool(raw and _choice(codec.decode(raw, Opaque))["delta"].get("content"))


def shortened(raw: bytes, stream: Stream, excess: int) -> bytes:
    """The chunk without the last `excess` characters of `stream`, or anything that follows them."""
    if not raw or stream == "tool":
        return b""
    chunk = codec.decode(raw, Opaque)
    choice = _choice(chunk)
    delta = choice["delta"]
    thoughts = [name for name in ("reasoning_content", "reasoning") if delta.get(name)]
    if stream == "reasoning" and thoughts:
        delta.pop("content", None)
    for name in thoughts if stream == "reasoning" and thoughts else ["content"]:
        delta[name] = delta[name][: max(0, len(delta[name]) - excess)]
    choice["finish_reason"] = None
    return msgspec.json.encode(chunk)


def absorb(whole: Opaque, part: Opaque) -> None:
    """Add a delta, or a chunk's logprobs, to the sum of those before it."""
    for key, value in part.items():
        held = whole.get(key)
        if isinstance(value, dict) and isinstance(held, dict):
            absorb(held, value)
        elif isinstance(value, str | list) and type(held) is type(value) and key not in ("role", "id"):
            whole[key] += value
        elif value is not None or held is None:
            whole[key] = value


def _choice(chunk: Opaque) -> Any:
    return chunk["choices"][0]
