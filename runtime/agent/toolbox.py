"""The tools of one turn, and the course of one call: its arguments, its approval, and its result."""

import math
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import trio

from turnward.actors.kernel.tasks import worst_leaf
from turnward.actors.turn.model_turn import ModelTurn, Timeline
from turnward.protocol.commands import ToolResult
from turnward.protocol.conversation import ToolOutput, ToolUse
from turnward.protocol.errors import Failure, FatalToolError, Stop, TurnwardError
from turnward.protocol.events import ApprovalNeeded, ToolCalled, ToolReturned
from turnward.protocol.message import Opaque, ToolSpec
from turnward.protocol.settings import Settings
from turnward.runtime.agent.functions import as_text, error_text
from turnward.runtime.flows.inbox import Inbox

MAY_HAVE_RUN = "It may have taken effect, so find out before you repeat it."
NOT_RUN = "Error: the turn was stopped before this call began, so it was not run."
UNRETURNED = f"Error: the turn was stopped before this call returned. {MAY_HAVE_RUN}"
SAVE_SECONDS = 1.0
"""How long a call waits to be on record. Then it runs all the same."""
Save = Callable[[], trio.Event]
"""Stores the turn's steps as they stand. The event is set when that is over."""


class Tool(NamedTuple):
    """A tool of one turn, and who runs it."""

    spec: ToolSpec
    require_arguments: Callable[[ModelTurn, str], Awaitable[None]]
    """Raises for arguments that it would refuse."""
    run: Callable[[ModelTurn, str], Awaitable[str]] | None = None
    """It is given a turn of its own to work in. None for a tool that the turn's owner runs."""
    builtin: bool = False
    needs_approval: bool = False


@dataclass(eq=False)
class CallStep:
    """The calls of one reply. Each of `outputs` is filled in as its call returns."""

    number: int
    calls: list[ToolUse]
    outputs: list[ToolOutput]
    by_a_subagent: bool


class Toolbox:
    """The tools of one turn, by name."""

    def __init__(
        self, tools: Iterable[Tool], settings: Settings, inbox: Inbox, save: Save | None = None
    ) -> None:
        self.begun: list[CallStep] = []
        """The steps in which one of the caller's tools began. The history must have them, however it ends."""
        self._settings = settings
        self._inbox = inbox
        self._save = save
        self.tools: dict[str, Tool] = {}
        for tool in tools:
            if self.tools.setdefault(tool.spec.name, tool) is not tool:
                raise TurnwardError("bad_tool", f"Two tools are named {tool.spec.name!r}.")

    @property
    def specs(self) -> list[ToolSpec]:
        return [tool.spec for tool in self.tools.values()]

    def only(self, wanted: Callable[[Tool], bool]) -> "Toolbox":
        fewer = Toolbox(filter(wanted, self.tools.values()), self._settings, self._inbox, self._save)
        fewer.begun = self.begun
        return fewer

    async def run(self, turn: ModelTurn, step: CallStep) -> None:
        """Run one step's calls at once."""
        async with trio.open_nursery() as nursery:
            for call, output in zip(step.calls, step.outputs, strict=True):
                nursery.start_soon(self._call, turn, step, call, output)

    async def _call(self, turn: ModelTurn, step: CallStep, call: ToolUse, output: ToolOutput) -> None:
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
            which: Opaque = {
                "id": name,
                "name": call.name,
                "candidate": turn.context.candidate,
                "step": step.number,
            }
            try:
                if tool and asks:
                    await tool.require_arguments(turn, call.text)
                    await self._approval(turn, ApprovalNeeded(**which, arguments=call.text), timeline)
                if tool and not tool.builtin:
                    await self._begin(step, output)
                called = ToolCalled(**which, arguments=call.text, client=remote)
                called.traceparent = timeline.traceparent() if remote else None
                tell(called)
                result.text = await self._result(turn.for_tool(call.name, timeline), called)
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
                if self._save and self.begun and not turn.root.stopped:
                    self._save()

    async def _begin(self, step: CallStep, output: ToolOutput) -> None:
        """Put a call on record before it can have any effect."""
        [result] = output.blocks
        result.text = UNRETURNED
        if step not in self.begun:
            self.begun.append(step)
        if not self._save or (saved := self._save()).is_set():
            return
        try:
            with trio.move_on_after(SAVE_SECONDS):
                await saved.wait()
            await trio.lowlevel.checkpoint_if_cancelled()
        except trio.Cancelled:
            result.text = NOT_RUN
            raise

    async def _approval(self, turn: ModelTurn, needed: ApprovalNeeded, timeline: Timeline) -> None:
        """Return only if the call may run."""
        await trio.lowlevel.checkpoint_if_cancelled()
        turn.sink.put(needed)
        with timeline.during("approval", needed.name):
            answer = await self._inbox.approval(needed.id, self._settings.approval_timeout_ms / 1000)
            if answer is None:
                raise TurnwardError("timeout", "Nobody approved this call in time, so it was not run.")
            if isinstance(answer, ToolResult):
                raise _error_in(answer)
            if not answer.allow:
                raise TurnwardError("refused", f"The user denied this call. {answer.reason}".strip())
        await trio.lowlevel.checkpoint_if_cancelled()  # A stop may have come just after the approval.

    async def _result(self, turn: ModelTurn, call: ToolCalled) -> str:
        tool = self.tools.get(call.name)
        timeout_ms = self._settings.tool_timeout_ms
        if tool is None:
            raise TurnwardError(
                "bad_tool", f"There is no tool {call.name!r}. There are: {', '.join(self.tools)}."
            )
        # A built-in tool is bounded by the deadlines of its own requests.
        with trio.move_on_after(math.inf if tool.builtin else timeout_ms / 1000) as timer:
            text = await (tool.run(turn, call.arguments) if tool.run else self._owners_result(call))
        if timer.cancelled_caught:
            raise TurnwardError("timeout", f"The tool took over {timeout_ms} ms. {MAY_HAVE_RUN}")
        if len(text) > (most := self._settings.limits.tool_result_chars):
            raise TurnwardError("too_large", f"The tool ran, but its result is over {most} characters.")
        return text

    async def _owners_result(self, call: ToolCalled) -> str:
        self._inbox.offer(call)
        result = await self._inbox.result(call.id)
        if result.error or result.fatal:
            raise _error_in(result)
        return as_text(result.content)


def _error_in(result: ToolResult) -> Exception:
    if result.fatal:
        return FatalToolError(as_text(result.content))
    return TurnwardError("tool_failed", as_text(result.content).removeprefix("Error: "))
