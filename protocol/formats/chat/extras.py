"""Fields of a delta that we do not know, added up for a client that wants the reply whole."""

from typing import Any

from turnward.protocol.message import Opaque


class _Pieces(list[str]):
    """Not yet known to be text in pieces, or a label that each chunk repeats."""


def absorb(whole: Opaque, part: Opaque) -> None:
    """Add a delta's fields that we do not know to `whole`, for a client that wants the reply whole."""
    for key, value in part.items():
        held = whole.get(key)
        if isinstance(value, str):
            if not isinstance(held, _Pieces):
                held = _Pieces()
                whole[key] = held
            if value:
                held.append(value)
        elif isinstance(value, dict):
            if not isinstance(held, dict):
                held = {}
                whole[key] = held
            absorb(held, value)
        elif type(value) is list and type(held) is list:
            held += value
        elif value is not None:
            whole[key] = value


def settled(whole: Any) -> Any:
    """What `absorb` has gathered, as plain values."""
    if isinstance(whole, _Pieces):
        return whole[0] if len(set(whole)) == 1 else "".join(whole)
    if isinstance(whole, dict):
        return {key: settled(value) for key, value in whole.items()}
    return whole
