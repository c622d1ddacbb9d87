"""A turn's tools, and the running of one step's calls."""

import math
from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple

import trio

from turnward.actors.kernel.tasks import worst_leaf
from turnward.actors.turn.model_turn import ModelTurn
from turnward.protocol.commands import Approval, ToolResult
from turnward.protocol.conversation import Opaque, ToolOutput, ToolSpec, ToolUse
from turnward.protocol.errors import Failure, FatalToolError, Stop, TurnwardError
from turnward.protocol.events import ApprovalNeeded, ToolCalled, ToolReturned
from turnward.protocol.settings import Settings
from turnward.runtime.agent.functions import as_text, error_text
from turnward.runtime.flows.live import Inbox

UNRETURNED = "Error: the turn was stopped before this call returned."


class Tool(NamedTuple):
    """A tool of one turn, and who runs it."""

    spec: ToolSpec
    run: Callable[[ModelTurn, str], Awaitable[str]] | None
    """It is given a turn of its own to work in. None for a tool that the turn's owner runs."""
    builtin: bool = False
    needs_approval: bool = False


class Toolbox:
    """The tools of one turn, by name."""

    def __init__(self, tools: Iterable[Tool], settings: Settings, inbox: Inbox) -> None:
        self._settings = settings
        self._inbox = inbox
        self.tools: dict[str, Tool] = {}
        for tool in tools:
            if self.tools.setdefault(tool.spec.name, tool) is not tool:
                raise TurnwardError("bad_tool", f"Two tools are named {tool.spec.name!r}.")

    @property
    def specs(self) -> list[ToolSpec]:
        return [tool.spec for tool in self.tools.values()]

    def only(self, wanted: Callable[[Tool], bool]) -> "Toolbox":
        return Toolbox(filter(wanted, self.tools.values()), self._settings, self._inbox)

    async def run(self, turn: ModelTurn, step: int, calls: list[ToolUse], outputs: list[ToolOutput]) -> None:
        """Run one step's calls at once. Each of `outputs` is filled in as its call returns."""
        async with trio.open_nursery() as nursery:
            for call, output in zip(calls, outputs, strict=True):
                nursery.start_soon(self._call, turn, step, call, output)

    async def _call(self, turn: ModelTurn, step: int, call: ToolUse, output: ToolOutput) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        tool = self.tools.get(call.name)
        [result] = output.blocks
        remote = bool(tool and not tool.run)
        asks = bool(tool and tool.needs_approval)
        # The owner must hear of what waits for it even from inside a built-in tool.
        tell = turn.sink.put if remote or asks else turn.emit
        with (
            self._inbox.expecting(call.id) as name,
            turn.timeline.during("tool", call.name if tool else "unknown") as timeline,
        ):
            which: Opaque = {"id": name, "name": call.name, "candidate": turn.context.candidate, "step": step}
            try:
                if asks:
                    tell(ApprovalNeeded(**which, arguments=call.text))
                    with timeline.during("approval", call.name):
                        await self._approval(name)
                tell(ToolCalled(**which, arguments=call.text, client=remote))
                result.text = await self._result(turn.for_tool(call.name, timeline), call, name)
                output.error = False
            except Exception as raised:
                result.text = error_text(raised)
                timeline.span.error = "tool_failed"
                if isinstance(error := worst_leaf(raised), FatalToolError):
                    said = as_text(f"The tool {call.name} failed: {error}")[:10_000]
                    turn.root.stop(Stop.of(Failure("tool_failed", said)))
            finally:
                if not turn.root.stopped:
                    tell(ToolReturned(**which, content=result.text, error=output.error))

    async def _approval(self, name: str) -> None:
        with trio.move_on_after(self._settings.approval_timeout_ms / 1000):
            if (approval := await self._inbox.answer(name, Approval)).allow:
                return
            raise TurnwardError("refused", f"The user denied this call. {approval.reason}".strip())
        raise TurnwardError("timeout", "Nobody approved this call in time, so it was not run.")

    async def _result(self, turn: ModelTurn, call: ToolUse, name: str) -> str:
        tool = self.tools.get(call.name)
        timeout_ms = self._settings.tool_timeout_ms
        if tool is None:
            raise TurnwardError(
                "bad_tool", f"There is no tool {call.name!r}. There are: {', '.join(self.tools)}."
            )
        # A built-in tool is bounded by the deadlines of its own requests.
        with trio.move_on_after(math.inf if tool.builtin else timeout_ms / 1000) as timer:
            text = await (tool.run(turn, call.text) if tool.run else self._owners_result(name))
        if timer.cancelled_caught:
            raise TurnwardError("timeout", f"The tool took over {timeout_ms} ms.")
        if len(text) > (most := self._settings.limits.tool_result_chars):
            raise TurnwardError("too_large", f"The result is over {most} characters.")
        return text

    async def _owners_result(self, name: str) -> str:
        result = await self._inbox.answer(name, ToolResult)
        if result.fatal:
            raise FatalToolError(as_text(result.content))
        if result.error:
            raise TurnwardError("tool_failed", as_text(result.content).removeprefix("Error: "))
        return as_text(result.content)
