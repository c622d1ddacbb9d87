"""What one row of `ask --jsonl` or of `eval` asks. Any other fields are the file's own business."""

import ast
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from turnward.protocol import codec
from turnward.protocol.errors import TurnwardError
from turnward.protocol.message import Message, Opaque
from turnward.protocol.settings import Patch
from turnward.runtime.agent.functions import as_text
from turnward.runtime.doors.cli.batches.rows import ANSWERING, ASKING, TOO_MANY_CELLS, Row

LETTERS = "ABCDEFGHIJ"
HOW_TO_CHOOSE = 'End with "Answer:" and the letter of your choice.'
_LONGEST_LITERAL = 100_000


@dataclass(frozen=True)
class RowQuestion:
    """A row, with its `choices` written into its last message."""

    fields: Opaque
    """Those that are filled in, by their names in lower case."""
    messages: list[Message]
    system: str | None
    choices: list[str]
    verify: Patch

    @classmethod
    def of(cls, row: Row, *, preferred: str) -> "RowQuestion":
        """`preferred` is the field to ask, in a row that has both `prompt` and `question`."""
        fields = _fields_of(row)
        # A prompt in JSON may have other fields of any name, which must not change what is asked.
        is_an_exam = row.is_of_a_table or not fields.keys().isdisjoint(ANSWERING)
        names = [name for name in ("messages", preferred, *ASKING) if name in fields]
        messages = _messages_in(fields, names, is_an_exam)
        choices = _choices_in(fields) if is_an_exam or "choices" in fields else []
        if choices:
            messages[-1] = _with_choices(messages[-1], choices)
        system = _read(fields, "system", str | None)
        verify = _read({"verify": structured(fields.get("verify", {}))}, "verify", Patch)
        return cls(fields, messages, system, choices, verify)

    @property
    def id(self) -> object:
        return self.fields.get("id")


def _fields_of(row: Row) -> Opaque:
    value = codec.decode(row.data, Opaque | str)
    fields = {"prompt": value} if isinstance(value, str) else value
    if isinstance(fields.get(TOO_MANY_CELLS), list):
        raise TurnwardError("bad_input", "The row has more cells than the header. Quote any comma.")
    filled = {name: cell for name, cell in fields.items() if cell not in (None, []) and str(cell).strip()}
    in_any_case = {name.strip().lower(): cell for name, cell in filled.items()}
    return in_any_case | {name: cell for name, cell in filled.items() if name.islower()}  # `id` before `ID`.


def _read(fields: Opaque, name: str, kind: Any) -> Any:
    try:
        return codec.validated(fields.get(name), kind)
    except TurnwardError as error:
        raise TurnwardError("bad_message", f"The row's `{name}` cannot be read. {error}") from None


def structured(cell: object) -> object:
    """A table's cell holds a list or a map as JSON, or as Python prints it."""
    if not (isinstance(cell, str) and cell.lstrip().startswith(("[", "{"))):
        return cell
    with suppress(TurnwardError):
        return codec.decode(cell, Any)
    is_numpys = "' '" in cell  # Its list has no commas, so Python would join the items.
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if len(cell) < _LONGEST_LITERAL and not is_numpys:
            return ast.literal_eval(cell.strip())
    return cell


def _messages_in(fields: Opaque, names: Sequence[str], is_an_exam: bool) -> list[Message]:
    if not names:
        raise TurnwardError("bad_input", "The row has no `prompt`, `question` or `messages`.")
    name = names[0]
    match value := structured(fields[name]) if name == "messages" or is_an_exam else fields[name]:
        case [{"role": _}, *_]:
            messages: list[Message] = _read({name: value}, name, list[Message])
            return messages
    a_conversation = "a list of messages with `role` and `content`"
    if name == "messages":
        raise TurnwardError("bad_input", f"The row's `messages` should be {a_conversation}.")
    if isinstance(fields[name], list | dict):
        raise TurnwardError("bad_input", f"The row's `{name}` should be text, or {a_conversation}.")
    passages = [fields[other] for other in ("passage", "context") if is_an_exam and other in fields]
    parts = [*passages, fields[name]]
    if name == "instruction" and "input" in fields:
        parts.append(fields["input"])
    return [Message("user", "\n\n".join(as_text(part).strip() for part in parts).replace("\r\n", "\n"))]


def _choices_in(fields: Opaque) -> list[str]:
    """A list, a map by letter, a line or a `|` for each, or the columns A, B, C and so on."""
    choices: list[object] = []
    match value := structured(fields.get("choices", fields.get("options"))):
        case None:
            columns = {re.sub(r"^(?:option|choice)[ _]?", "", name): cell for name, cell in fields.items()}
            choices = [columns[letter] for letter in takewhile(columns.__contains__, LETTERS.lower())]
            is_a_table_of_options = len(choices) > 2 and all(isinstance(one, str) for one in choices)
            return [as_text(one).strip() for one in choices] if is_a_table_of_options else []
        case {"text": [*choices]} | [*choices]:
            pass
        case dict() if [str(key).upper() for key in value] == list(LETTERS[: len(value)]):
            choices = list(value.values())
        case str() if not value.lstrip().startswith("["):
            choices = [*value.strip().split("\n" if "\n" in value.strip() else "|")]
    if 2 <= len(choices) <= len(LETTERS) and not any(isinstance(one, dict | list) for one in choices):
        return [
            _without_its_letter(as_text(one).strip(), letter)
            for one, letter in zip(choices, LETTERS, strict=False)
        ]
    if "choices" not in fields:  # `options` may be anything.
        return []
    raise TurnwardError(
        "bad_input", f"""The row's `choices` should be 2 to {len(LETTERS)} texts, as in ["Rome", "Paris"]."""
    )


def _without_its_letter(choice: str, letter: str) -> str:
    return choice.removeprefix(f"{letter}. ").removeprefix(f"{letter}) ").removeprefix(f"({letter}) ")


def _with_choices(message: Message, choices: list[str]) -> Message:
    if message.role != "user":
        raise TurnwardError("bad_input", "A row with `choices` must end with a message of the user's.")
    listed = "\n".join(f"{letter}. {choice}" for letter, choice in zip(LETTERS, choices, strict=False))
    added = f"{listed}\n{HOW_TO_CHOOSE}"
    if isinstance(message.content, list):
        return replace(message, content=[*message.content, {"type": "text", "text": added}])
    return replace(message, content=f"{message.text}\n{added}")
