"""Rubrics from Markdown, a map or a list. The headings are those of llm-verifier's files."""

import re
from collections.abc import Mapping, Sequence

from turnward.protocol.errors import TurnwardError
from turnward.protocol.results import Criterion, Rubric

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
