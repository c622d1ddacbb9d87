"""Finding a rubric by name or path."""

import os
from functools import cache
from importlib.resources import files
from pathlib import Path

from turnward.criteria.parser import parse_inline, parse_markdown
from turnward.protocol.errors import TurnwardError
from turnward.protocol.results import Rubric
from turnward.protocol.settings import CriteriaSpec

MAX_FILE_BYTES = 2**20


@cache
def shipped() -> dict[str, str]:
    """The text of each rubric in the package, by name."""
    found = sorted((f.name, f) for f in files("turnward.criteria").iterdir() if f.name.endswith(".md"))
    return {name.removesuffix(".md"): file.read_text("utf-8") for name, file in found}


def source(name: str, *, paths: bool) -> str:
    """The text of a rubric. `paths` is false for a name from the network, which must never reach a file."""
    by_name = {key.lower(): text for key, text in shipped().items()}
    if name.lower() in by_name:
        return by_name[name.lower()]
    known = ", ".join(shipped())
    if not paths:
        raise TurnwardError("bad_criteria", f"No criteria are named {name[:80]!r}. There are: {known}.")
    try:
        path = Path(os.path.expanduser(name))
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is over {MAX_FILE_BYTES} bytes")
        return path.read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        message = f"{name[:200]!r} is not one of {known}, nor a readable UTF-8 file: {error}"
        raise TurnwardError("bad_criteria", message) from None


def load(spec: CriteriaSpec, *, paths: bool) -> Rubric:
    return parse_markdown(source(spec, paths=paths)) if isinstance(spec, str) else parse_inline(spec)
