"""An answer that must be JSON of a given shape."""

import re
from typing import Any

import msgspec
import trio

from turnward.actors.turn.model_turn import ModelTurn
from turnward.protocol import codec
from turnward.protocol.codec import require_shallow
from turnward.protocol.commands import ToolResult
from turnward.protocol.conversation import Aside, Schema
from turnward.protocol.errors import TurnwardError
from turnward.protocol.events import CheckNeeded
from turnward.protocol.message import Opaque
from turnward.runtime.agent.functions import Shape, as_text, shape_of
from turnward.runtime.agent.schemas import SchemaChecker
from turnward.runtime.flows.inbox import Inbox

_FENCED = re.compile(r"\s*```(?:json)?\s*(.*?)```\s*", re.DOTALL | re.IGNORECASE)
MAX_SCHEMA_BYTES = 256 * 2**10
OWNER_SECONDS = 5
"""How long an answer waits for its owner's check. A detached turn may have no owner."""


def unfenced(text: str) -> str:
    found = _FENCED.fullmatch(text)
    return found[1] if found else text


def output_shape(kind: Any) -> Shape:
    try:
        return shape_of(kind)
    except (TypeError, NameError) as error:
        raise TurnwardError("bad_message", f"{kind!r} cannot be an `output`: {error}") from None


class Output:
    """The shape that a turn's answer must have."""

    def __init__(
        self, schema: Opaque, kind: Any, checker: SchemaChecker, owners_check: "OwnersCheck | None"
    ) -> None:
        """`kind` is the Python type that the schema was made from, if that is in this process."""
        require_shallow(schema, "output")
        if len(codec.packed(schema, msgspec.json.encode)) > MAX_SCHEMA_BYTES:
            raise TurnwardError("too_large", f"`output` is over {MAX_SCHEMA_BYTES} bytes.")
        self.schema = Schema(schema)
        self._checker = checker
        self._owners_check = owners_check
        self._shape = None if kind is None else output_shape(kind)

    async def require_a_schema(self) -> None:
        if not self._shape and (fault := await self._checker.fault_of(self.schema.schema or {})):
            raise TurnwardError("bad_message", f"`output` is not a JSON Schema: {fault}")

    async def value_of(self, text: str) -> Any:
        """The value that an answer's text holds. Raises `bad_output` if it does not fit."""
        try:
            value = self._shape.decode(unfenced(text)) if self._shape else codec.decode(unfenced(text), Any)
            fault = None if self._shape else await self._fault_in_the_json(text, value)
        except TurnwardError as error:
            fault = str(error)
        if fault:
            raise TurnwardError("bad_output", f"The answer does not fit the shape asked for: {fault[:2_000]}")
        return value

    async def fault_in(self, text: str) -> str | None:
        try:
            await self.value_of(text)
        except TurnwardError as error:
            return str(error)
        return None

    def feedback(self, text: str, error: TurnwardError) -> Aside:
        again = f"{error}\nAnswer again, with only JSON that fits this schema:\n{as_text(self.schema.schema)}"
        return Aside(again, after=text or "[No answer.]")

    async def _fault_in_the_json(self, text: str, value: object) -> str | None:
        fault = await self._checker.fault_in(self.schema.schema or {}, value)
        if fault or not self._owners_check:
            return fault
        return await self._owners_check.fault_in(text)


class OwnersCheck:
    """Asks the turn's owner about each answer, since a type in its language may demand more than a schema."""

    def __init__(self, turn: ModelTurn, inbox: Inbox) -> None:
        self._turn = turn
        self._inbox = inbox
        self._passed: set[str] = set()

    async def fault_in(self, text: str) -> str | None:
        if text in self._passed:  # It was checked as a candidate, and has won.
            return None
        result = await self._ask(text)
        if result is None:
            self._turn.meter.warn(
                "The client did not check the answer, so it is known only to fit the schema."
            )
        elif result.error or result.fatal:
            return as_text(result.content) or "the client turned it down."
        self._passed.add(text)
        return None

    async def _ask(self, text: str) -> ToolResult | None:
        with self._inbox.expecting("output") as name, trio.move_on_after(OWNER_SECONDS):
            self._turn.sink.put(CheckNeeded(id=name, text=text))
            return await self._inbox.result(name)
        return None
