"""Finds a rubric by name or path, and reads it from Markdown, a map or a list.

The headings of the Markdown are those of llm-verifier's files.
"""

import os
import re
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path

from turnward.protocol.errors import TurnwardError
from turnward.protocol.results import Criterion, Rubric
from turnward.protocol.settings import CriteriaSpec

MAX_CRITERIA = 16
_COMMENT = re.compile(r"<!--.*?(?:-->|\Z)", re.DOTALL)
_HEADING = re.compile(r" {0,3}(#{1,3})\s+(.*)")
_ID = re.compile(r"\{#([^{}\s]+)\}$")


def parse_markdown(text: str) -> Rubric:
    note: list[str] = []
    entries: list[tuple[str, list[str]]] = []
    section = ""
    body = None
    fenced = False
    for line in _COMMENT.sub("", text).splitlines():
        if line.lstrip().startswith("```"):
            fenced = not fenced
        heading = None if fenced else _HEADING.fullmatch(line.rstrip())
        depth = len(heading[1]) if heading else 0
        if heading and depth == 2:
            section = " ".join(heading[2].lower().split())
            body = note if "ground truth" in section else None
        elif heading and depth == 3 and "criteri" in section:
            body = []
            entries.append((heading[2], body))
        elif body is not None and depth != 1:
            body.append(line.rstrip())
    if not entries:
        raise TurnwardError("bad_criteria", "No criteria: put `### Name` headings under `## Criteria`.")
    rows = []
    for title, lines in entries:
        given = _ID.search(title)
        rows.append((given[1] if given else "", _ID.sub("", title).strip(), "\n".join(lines)))
    return _rubric(rows, "\n".join(note).strip())


def parse_inline(spec: Mapping[str, str] | Sequence[str | Mapping[str, str]]) -> Rubric:
    _require_few(len(spec))
    if isinstance(spec, Mapping):
        return _rubric([("", name, description) for name, description in spec.items()])
    rows = []
    for item in spec:
        if isinstance(item, str):
            rows.append(("", item, item))
        elif unknown := item.keys() - {"id", "name", "description"}:
            raise TurnwardError(
                "bad_criteria", f"A criterion has id, name and description, not {min(unknown)!r}."
            )
        else:
            description = item.get("description", "")
            rows.append((item.get("id", ""), item.get("name") or item.get("id") or description, description))
    return _rubric(rows)


def _require_few(count: int) -> None:
    if not 1 <= count <= MAX_CRITERIA:
        raise TurnwardError("bad_criteria", f"Give 1 to {MAX_CRITERIA} criteria, not {count}.")


def _rubric(rows: list[tuple[str, str, str]], note: str = "") -> Rubric:
    _require_few(len(rows))
    criteria: dict[str, Criterion] = {}
    for given, name, description in rows:
        if not description.strip():
            raise TurnwardError("bad_criteria", f"The criterion {name!r} has no description.")
        stem = given or re.sub(r"\W+", "_", name.lower())[:40].strip("_") or "criterion"
        unique = stem
        copies = 1
        while unique in criteria:
            copies += 1
            unique = f"{stem}_{copies}"
        criteria[unique] = Criterion(unique, name.strip(), description.strip())
    return Rubric(list(criteria.values()), note)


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
