"""Reads the rows of a batch, from JSON Lines or from a table. Each row becomes one JSON value."""

import codecs
import csv
import io
import re
from collections.abc import Awaitable, Callable, Iterator
from itertools import islice
from pathlib import PurePath
from typing import NamedTuple

import msgspec

from turnward.protocol.errors import TurnwardError, encodable
from turnward.runtime.doors.cli.input import MAX_INPUT_BYTES, Input, refuse_an_array

ASKING = ("messages", "question", "prompt", "problem", "instruction", "input")
"""A table's header has one of these."""
ANSWERING = (
    *("answer", "expected", "target", "answers", "ideal", "answerkey"),
    *("expected answer", "expected_answer", "correct answer", "correct_answer"),
)
_KNOWN = {*ASKING, *ANSWERING, "id", "system", "choices", "check"}
LINES_ABOVE_THE_HEADER = 50
TOO_MANY_CELLS = ""
"""The key of the cells that no column names."""


class Row(NamedTuple):
    """One row of a batch's input, and the number of its line."""

    number: int
    data: bytes
    is_of_a_table: bool = False


class Rows(NamedTuple):
    """A batch's input. `next` gives None at its end."""

    next: Callable[[], Awaitable[Row | None]]
    total: int | None

    @classmethod
    def of(cls, rows: list[Row]) -> "Rows":
        unread = iter(rows)

        async def next_row() -> Row | None:
            return next(unread, None)

        return cls(next_row, len(rows))

    @classmethod
    def of_lines(cls, source: Input, total: int | None, *, arrays: bool = False) -> "Rows":
        """They are read as they are needed. With `arrays`, the first may be a JSON array."""

        async def next_row() -> Row | None:
            data = await (source.line() if arrays else source.row())
            return Row(source.line_number, data) if data else None

        return cls(next_row, total)


async def rows_of_questions(source: Input, encoding: str | None) -> Rows:
    """The rows of `ask --jsonl` and of `eval`. All but JSON Lines in UTF-8 is read whole."""
    csv.field_size_limit(MAX_INPUT_BYTES)
    suffix = PurePath(source.name or "").suffix.lower()
    label = source.name or "The input"
    total = source.count_rows()
    start = await source.start()
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = encoding or "utf-16"
    if not (encoding or _is_a_table(suffix, start.decode("utf-8-sig", errors="replace"))):
        return Rows.of_lines(source, total)
    text = _decoded(await source.raw(), encoding or "UTF-8", label)
    lines = io.StringIO(text, newline=None).readlines()
    if not _is_a_table(suffix, text[: 2**20]):
        refuse_an_array(text.lstrip()[:1].encode())
        rows = [Row(number, line.strip().encode()) for number, line in enumerate(lines, 1)]
        return Rows.of([row for row in rows if row.data])
    try:
        return Rows.of(_rows_of_a_table(lines, is_csv=suffix == ".csv"))
    except csv.Error as error:
        raise TurnwardError("bad_input", f"{label} cannot be read as a table: {error}.") from None


def _decoded(data: bytes, encoding: str, label: str) -> str:
    try:
        return encodable(data.decode(encoding)).removeprefix("\ufeff")
    except LookupError:
        raise TurnwardError("bad_input", f"There is no encoding {encoding!r}. Try cp1252.") from None
    except UnicodeError as error:
        advice = "Name its encoding, as in --encoding cp1252."
        raise TurnwardError("bad_input", f"{label} is not {encoding}: {error}. {advice}") from None


def _is_a_table(suffix: str, start: str) -> bool:
    """Its name says so, or it has a header."""
    if suffix in (".csv", ".tsv"):
        return True
    if suffix in (".jsonl", ".ndjson", ".json") or start.lstrip().startswith(("{", "[")):
        return False
    return bool(_header_of(io.StringIO(start, newline=None).readlines(), is_csv=False))


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]

    @property
    def columns(self) -> list[str]:
        return [name.strip().lower() for name in self.names if name.strip()]


def _header_of(lines: list[str], *, is_csv: bool) -> _Header | None:
    """Of the first lines, the one that looks most like a header. A title may name a column by chance."""
    declared = re.fullmatch(r'"?sep=(.)"?[,;\t]*\n?', lines[0], re.IGNORECASE) if lines else None
    usual = ",;\t|" if is_csv else "\t,;|"

    def likeness(header: _Header) -> tuple[int, bool, int]:
        below = csv.reader(
            (line[:100_000] for line in lines[header.line :][:200]), delimiter=header.delimiter
        )
        first_row = next(filter(None, below), [])
        return (
            len(_KNOWN.intersection(header.columns)),
            len(first_row) == len(header.names),
            len(header.columns),
        )

    headers = [
        _Header(number, delimiter, _cells_of(line, delimiter))
        for number, line in enumerate(islice(lines, LINES_ABOVE_THE_HEADER + 1), 1)
        for delimiter in (declared[1] if declared else usual)
    ]
    headers = [header for header in headers if not set(header.columns).isdisjoint(ASKING)]
    return max(headers, key=likeness, default=None)


def _cells_of(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])


def _rows_of_a_table(lines: list[str], *, is_csv: bool) -> list[Row]:
    header = _header_of(lines, is_csv=is_csv)
    if not header:
        first = next((line.strip()[:200] for line in lines if line.strip()), "")
        raise csv.Error(
            f"no line near its top names a column `question`, `prompt` or `messages`. It begins {first!r}"
        )
    if twice := [column for column in header.columns if header.columns.count(column) > 1]:
        raise csv.Error(f"it has two columns `{twice[0]}`")
    try:
        return list(_rows_under(header, lines, has_quotes=True))
    except csv.Error:
        if header.delimiter != "\t":
            raise
        return list(_rows_under(header, lines, has_quotes=False))  # Many programs quote nothing between tabs.


def _rows_under(header: _Header, lines: list[str], *, has_quotes: bool) -> Iterator[Row]:
    reader = csv.reader(
        lines[header.line :],
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if has_quotes else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    number = header.line + 1
    try:
        for cells in reader:
            is_the_header_again = [cell.strip().lower() for cell in cells if cell.strip()] == header.columns
            is_empty = "".join(cells).strip() in ("", "```")  # A table may be pasted from a chat.
            if not is_empty and not is_the_header_again:
                yield Row(number, msgspec.json.encode(_by_name(header.names, cells)), is_of_a_table=True)
            number = header.line + reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"the row at line {number} has a fault in its quotes ({error})") from None


def _by_name(names: list[str], cells: list[str]) -> dict[str, str | list[str]]:
    row: dict[str, str | list[str]] = {
        name: cell for name, cell in zip(names, cells, strict=False) if name.strip()
    }
    if any(map(str.strip, cells[len(names) :])):
        row[TOO_MANY_CELLS] = cells[len(names) :]
    return row
