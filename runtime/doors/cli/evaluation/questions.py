"""A file of questions, as JSON Lines or CSV."""

import csv
import io
import re
from typing import NamedTuple

import msgspec

from turnward.actors.selector.answers import final_answer, normalised
from turnward.protocol import codec
from turnward.protocol.conversation import Opaque
from turnward.protocol.errors import TurnwardError
from turnward.runtime.agent.functions import as_text
from turnward.runtime.doors.cli.batch import Row, rows_of
from turnward.runtime.doors.cli.input import MAX_INPUT_BYTES, Input

_ASKED = ("question", "prompt", "problem", "input")
_EXPECTED = ("answer", "expected", "target")
_NUMBER = re.compile(r"(?<![\w.])-?\d[\d,]*(?:\.\d+)?")
_OPERATOR_BEFORE = re.compile(r"(?:[/^√{]|\d ?[*+×÷]|\\(?:times|cdot|sqrt)) ?\(?\Z")
_FACTOR_AFTER = re.compile(r" ?(?:\\pi|\\sqrt|[π√^])")


class KnownQuestion(NamedTuple):
    """A question, with the answer or the check that says what is right."""

    id: object
    text: str
    answer: str | None
    check: str | None

    @classmethod
    def of(cls, row: Row) -> "KnownQuestion":
        given = {name.strip().lower(): value for name, value in codec.decode(row.data, Opaque).items()}
        if "" in given and isinstance(given[""], list):
            raise TurnwardError("bad_input", "The row has more cells than the header. Quote any comma.")
        cells = {name: as_text(value).strip() for name, value in given.items() if value is not None}
        text = _first_filled(cells, _ASKED)
        answer = _first_filled(cells, _EXPECTED)
        if not text:
            raise TurnwardError("bad_input", f"The row has none of the fields {', '.join(_ASKED)}.")
        answer = answer and (final_answer(answer) or answer)
        return cls(given.get("id"), text.replace("\r\n", "\n"), answer, cells.get("check") or None)

    def is_answered_by(self, given: str | None) -> bool:
        """A number may be the last one in a sentence, as in `So she makes $18 a day`."""
        if given and self.answer and _NUMBER.fullmatch(self.answer):
            return (_last_number(given) or given) == self.answer
        return given == self.answer


def _first_filled(cells: dict[str, str], names: tuple[str, ...]) -> str | None:
    return next((cells[name] for name in names if cells.get(name)), None)


def _last_number(text: str) -> str | None:
    """The last number in a text. None if it is only part of an expression: 1/2 is not 2."""
    numbers = list(_NUMBER.finditer(text))
    if not numbers:
        return None
    number = numbers[-1]
    before = text[: number.start()]
    after = text[number.end() :]
    if _OPERATOR_BEFORE.search(before) or _FACTOR_AFTER.match(after):
        return None
    return normalised(number[0])


async def read_questions(name: str) -> list[Row]:
    source = Input(name)
    if not name.lower().endswith((".csv", ".tsv")):
        rows = []
        next_row = rows_of(source, source.row)
        while row := await next_row():
            rows.append(row)
        return rows
    try:
        text = io.StringIO((await source.whole()).decode().lstrip("\r\n"), newline=None)
        csv.field_size_limit(MAX_INPUT_BYTES)
        delimiter = max(",;\t", key=text.getvalue().partition("\n")[0].count)
        table = csv.DictReader(text, restkey="", delimiter=delimiter, skipinitialspace=True, strict=True)
        names = [column.strip().lower() for column in table.fieldnames or ()]
        if not set(names) & set(_ASKED):
            raise csv.Error(f"its first line must name a column `question`, among {names}")
        if twice := [column for column in names if column and names.count(column) > 1]:
            raise csv.Error(f"it has two columns `{twice[0]}`")
        filled = (cells for cells in table if any(str(cell or "").strip() for cell in cells.values()))
        return [Row(table.line_num, msgspec.json.encode(cells)) for cells in filled]
    except (UnicodeDecodeError, csv.Error) as error:
        raise TurnwardError("bad_input", f"{name} cannot be read as UTF-8 CSV: {error}.") from None
