"""A turn's tools, and the running of one step's calls."""

import math
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple

import trio

from turnward.actors.model_turn import ModelTurn
from turnward.protocol.chat import Message, ToolCall, ToolSpec
from turnward.protocol.errors import TurnwardError
from turnward.protocol.events import ToolCalled, ToolReturned
from turnward.runtime.functions import error_text
from turnward.runtime.job import Job

STOPPED = "Error: the turn was stopped before this call returned."


class Tool(NamedTuple):
    spec: ToolSpec
    run: Callable[[ModelTurn, str], Awaitable[str]] | None
    """None for a tool that the turn's owner runs."""
    builtin: bool = False


class Toolbox:
    def __init__(self, job: Job, tools: Iterable[Tool]) -> None:
        self._job = job
        self.tools: dict[str, Tool] = {}
        for tool in tools:
            if self.tools.setdefault(tool.spec.name, tool) is not tool:
                raise TurnwardError("bad_tool", f"Two tools are named {tool.spec.name!r}.")

    @property
    def specs(self) -> list[ToolSpec]:
        return [tool.spec for tool in self.tools.values()]

    def without_builtins(self) -> "Toolbox":
        return Toolbox(self._job, (tool for tool in self.tools.values() if not tool.builtin))

    async def run(self, turn: ModelTurn, calls: list[ToolCall], messages: list[Message]) -> None:
        """Every call has its result in `messages` from the start, so a stop leaves them valid."""
        results = [Message("tool", STOPPED, tool_call_id=call.id) for call in calls]
        messages += results
        async with trio.open_nursery() as nursery:
            for call, result in zip(calls, results, strict=True):
                nursery.start_soon(self._call, turn, call, result)

    async def _call(self, turn: ModelTurn, call: ToolCall, result: Message) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        job, name, settings = self._job, call.function.name, self._job.settings
        tool, failed = self.tools.get(name), True
        remote = tool is not None and tool.run is None
        # The owner must hear of its own calls even from a turn that is otherwise silent.
        tell = turn.outlet.put if remote else turn.emit
        with job.expecting(call.id) as (call_id, answer):
            about: dict[str, Any] = {
                "id": call_id,
                "name": name,
                "candidate": turn.candidate,
                "step": turn.step,
            }
            tell(ToolCalled(arguments=call.function.arguments, client=remote, **about))
            try:
                if tool is None:
                    raise TurnwardError(
                        "bad_tool", f"There is no tool {name!r}. There are: {', '.join(self.tools)}."
                    )
                # A built-in tool is bounded by the deadlines of its own requests.
                with trio.move_on_after(
                    math.inf if tool.builtin else settings.tool_timeout_ms / 1000
                ) as timer:
                    text = await (tool.run(turn, call.function.arguments) if tool.run else answer())
                if timer.cancelled_caught:
                    raise TurnwardError("timeout", f"The tool took over {settings.tool_timeout_ms} ms.")
                if len(text) > (most := settings.limits.tool_result_chars):
                    raise TurnwardError("too_large", f"The result is over {most} characters.")
                result.content, failed = text, False
            except Exception as error:
                result.content = error_text(error)
            finally:
                if not turn.root.stopped:
                    tell(ToolReturned(content=result.text, error=failed, **about))
