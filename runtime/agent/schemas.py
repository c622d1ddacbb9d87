"""Checks what a model wrote against a caller's JSON Schema."""

import fcntl
import os
from dataclasses import dataclass
from typing import Any

import anyio.to_process
import trio

from turnward.actors.kernel.shares import FairLimiter
from turnward.actors.kernel.tasks import one_per_run
from turnward.actors.turn.model_turn import ModelTurn
from turnward.protocol import codec
from turnward.protocol.codec import require_shallow
from turnward.protocol.errors import TurnwardError
from turnward.protocol.message import Opaque, ToolSpec
from turnward.protocol.schemas import BAD_SCHEMA, schema_fault

CHECK_SECONDS = 20

_processes = one_per_run("schema processes", lambda: FairLimiter(os.cpu_count() or 1))


@dataclass(frozen=True)
class SchemaChecker:
    """A stranger's pattern can take for ever to match, and only a process can be stopped in one."""

    trusted: bool
    tenant: str | None

    async def fault_of(self, schema: Opaque) -> str | None:
        """Why it is no JSON Schema."""
        return await self._fault(schema, None)

    async def fault_in(self, schema: Opaque, value: object) -> str | None:
        """Why the value does not fit."""
        return await self._fault(schema, [value])

    async def require_arguments(self, spec: ToolSpec, turn: ModelTurn, arguments: str) -> None:
        """Refuse a call that does not fit. Servers take loose schemas for tools, so a bad one only warns."""
        value = codec.decode(arguments.strip() or "{}", Any)
        of_the_schema = await self.fault_of(spec.parameters)
        fault = of_the_schema or await self.fault_in(spec.parameters, value)
        if fault and (of_the_schema or fault.startswith(BAD_SCHEMA)):
            turn.meter.warn(
                f"The arguments of {spec.name} went unchecked. Its schema is at fault: {fault[:200]}"
            )
        elif fault:
            raise TurnwardError("bad_message", f"The arguments do not fit: {fault[:2_000]}")

    async def _fault(self, schema: Opaque, value: list[Any] | None) -> str | None:
        if self.trusted:
            return schema_fault(schema, value)
        require_shallow(schema, "the schema")
        require_shallow(value, "the answer")
        async with _processes().place_for(self.tenant):
            with trio.move_on_after(CHECK_SECONDS):
                return await anyio.to_process.run_sync(
                    _fault_in_a_child,
                    schema,
                    value,
                    cancellable=True,
                    limiter=anyio.CapacityLimiter(1),  # We hold a place already.
                )
        return f"checking it took over {CHECK_SECONDS} s."


def _fault_in_a_child(schema: Opaque, value: list[Any] | None) -> str | None:
    """If turnward is killed meanwhile, our standard input closes, and the signal for that ends us."""
    flags = fcntl.fcntl(0, fcntl.F_GETFL)
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETFL, flags | os.O_ASYNC)
    try:
        return schema_fault(schema, value)
    finally:
        fcntl.fcntl(0, fcntl.F_SETFL, flags)
