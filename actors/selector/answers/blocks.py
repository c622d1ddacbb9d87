"""The code and the JSON in a reply, and a form of each in which layout does not count."""

import ast
import json
import re
import textwrap
import warnings
from contextlib import suppress
from decimal import Decimal
from itertools import islice
from typing import NamedTuple

import msgspec

MAX_FENCES = 1_000
MAX_PARSED_CHARS = 20_000
"""Longer Python is compared as other code is."""
_MOST_TRIES_AT_JSON = 50

_FENCE = re.compile(
    r"""(?<![`~"'])(`{3,20}|~{3,20})[ \t]{0,8}([\w+#-]{0,20})(?:[ :{][^\n`~]{0,80})?\r?$""", re.MULTILINE
)
_NOT_PROGRAMS = {"text", "txt", "plaintext", "output", "console", "math", "latex", "json"}
_SHELLS = {"bash", "sh", "shell", "zsh", "powershell"}
_DEFINITION = re.compile(
    r"^(?:(?:export|default|async|pub|public|static|final) ){0,4}"
    r"(?:def|class|function|fn|func|struct|interface|(?:int|void|bool|double)(?= \w{1,80}\()"
    r"|(?:const|let|var)(?= \w{1,80} ?= ?(?:async|function|\(|\w{1,80} ?=>))) (\w+)",
    re.MULTILINE,
)
_EXPORTS = re.compile(r"module\.exports\b|export (?:default \w+;?$|\{)")
_COMMENT = re.compile(r"\s*(?:#|//) ")


class Fenced(NamedTuple):
    """A block between fences, and where it is in its text."""

    language: str
    content: str
    start: int
    end: int


def fenced_in(text: str) -> list[Fenced]:
    """Models open a fence in the middle of a line, and leave the last one open. Markdown allows neither."""
    blocks = []
    opening = None
    for fence in islice(_FENCE.finditer(text), MAX_FENCES):
        if not opening:
            opening = fence
        elif _closes(fence, opening):
            blocks.append(_block(text, opening, fence.start(), fence.end()))
            opening = None
    if opening:
        blocks.append(_block(text, opening, len(text), len(text)))
    return [block for block in blocks if block.content.strip()]


def _closes(fence: re.Match[str], opening: re.Match[str]) -> bool:
    """One that is indented well beyond its opening is part of the code, as in a docstring."""
    is_inside_the_code = len(_indent_of(fence)) >= len(_indent_of(opening)) + 4
    return fence[1].startswith(opening[1]) and not fence[2] and not is_inside_the_code


def _indent_of(fence: re.Match[str]) -> str:
    before = fence.string[max(0, fence.start() - 80) : fence.start()].rpartition("\n")[2]
    return "" if before.strip() else before


def _block(text: str, opening: re.Match[str], closed_at: int, end: int) -> Fenced:
    content = text[opening.end() + 1 : closed_at].replace("\r\n", "\n").rstrip()
    if indent := _indent_of(opening):
        content = f"\n{content}".replace(f"\n{indent}", "\n")[1:]
    return Fenced(opening[2].lower(), f"{content}\n", opening.start(), end)


def is_a_program(block: Fenced) -> bool:
    return block.language not in _NOT_PROGRAMS


def code_in(text: str) -> str:
    """A reply's code, without fences, prose, output or examples of use. With no fence it is all code."""
    programs = _programs_in(text)
    if not programs:
        return text
    defining = _latest_definitions(programs) or [
        max(reversed(programs), key=lambda block: len(block.content))
    ]
    exports = [block for block in programs if block not in defining and _EXPORTS.match(block.content)]
    imports = [block for block in programs if block.end <= defining[0].start and _is_only_imports(block)]
    return "\n".join(
        block.content for block in [*imports, *defining, *exports] if block.language == defining[-1].language
    )


def defines_something(text: str) -> bool:
    return any(map(_names_in, _programs_in(text)))


def all_code_in(text: str) -> str:
    """The same for a vote. If no block defines anything, any may hold the difference between two replies."""
    programs = _programs_in(text)
    return (
        code_in(text)
        if not programs or _latest_definitions(programs)
        else "\n".join(block.content for block in programs)
    )


def _programs_in(text: str) -> list[Fenced]:
    blocks = fenced_in(text)
    programs = [block for block in blocks if is_a_program(block)] or blocks
    programs = [block for block in programs if block.language not in _SHELLS] or programs
    programs = programs[:1] + [block for block in programs[1:] if not _is_an_example(block, text)]
    return [block for block in programs if block.language or _names_in(block)] or programs


def _is_an_example(block: Fenced, text: str) -> bool:
    """It is introduced as one, and defines nothing but `main`."""
    introduction = text[max(0, block.start - 120) : block.start].strip().rpartition("\n")[2]
    return bool(re.search(r"(?i)example|usage", introduction)) and _names_in(block) <= {"main"}


def _is_only_imports(block: Fenced) -> bool:
    return not re.search(r"^(?!import |from |#|use |using |\s*$)", block.content, re.MULTILINE)


def _latest_definitions(blocks: list[Fenced]) -> list[Fenced]:
    """Those that define something. One whose names are all defined again has been corrected."""
    kept: list[Fenced] = []
    defined_later: set[str] = set()
    for block in reversed(blocks):
        names = _names_in(block)
        if not names <= defined_later:
            kept.insert(0, block)
        defined_later |= names
    return kept


def _names_in(block: Fenced) -> set[str]:
    return {name for name in _DEFINITION.findall(block.content) if not name.lower().startswith("test")}


def canonical_code(code: str) -> str:
    """Indentation and letter case count. Blank lines and lines of comment do not."""
    if len(code) > MAX_PARSED_CHARS:
        return code.strip()
    code = textwrap.dedent(code)
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if re.search(r"[(=:]", code) and (python := ast.unparse(ast.parse(code))):  # `ls -a` is Python too.
            return python
    lines = [line.rstrip() for line in code.splitlines() if line.strip()]
    return "\n".join([line for line in lines if not _COMMENT.match(line)] or lines)


def canonical_json(text: str) -> str | None:
    """None unless the whole text is an object or an array."""
    text = text.strip().removeprefix("```json").strip("`\r\n. ")
    if text.startswith(("{", "[")):
        with suppress(msgspec.DecodeError, RecursionError, ValueError):
            value = msgspec.json.Decoder(float_hook=_number).decode(text)
            return json.dumps(value, sort_keys=True, ensure_ascii=False, separators=(",", ":"))
    return None


def last_json_in(text: str) -> str | None:
    """The last object or array anywhere in some prose. An object comes first, since `[1]` may be a note."""
    found = []
    position = 0
    for _ in range(_MOST_TRIES_AT_JSON):
        opening = re.compile(r'\{\s*["}]|\[').search(text, position)
        if not opening:
            break
        try:
            _, position = json.JSONDecoder().raw_decode(text, opening.start())
        except json.JSONDecodeError as error:
            if opening[0] != "[":  # What is inside a broken object is not the answer.
                return None
            position = max(error.pos, opening.end())
        except (ValueError, RecursionError):
            return None
        else:
            found.append(text[opening.start() : position])
    found = [value for value in found if "{" in value] or found
    return canonical_json(found[-1]) if found else None


def _number(digits: str) -> float | int:
    number = float(digits)
    return int(Decimal(digits)) if number.is_integer() and abs(number) >= 1 else number or 0
