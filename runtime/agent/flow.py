"""The flow of a `start` command: its tools, its conversation, and the shape of its answer."""

import uuid
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import takewhile
from typing import NamedTuple

import trio
from msgspec.structs import replace

from turnward.actors.kernel.tasks import worst_leaf
from turnward.actors.turn.model_turn import ModelTurn
from turnward.protocol.commands import Start
from turnward.protocol.conversation import UNANSWERED, AnyBlock, Completion, Entry, Thought, is_bound, unbound
from turnward.protocol.errors import Stop, TurnwardError
from turnward.protocol.exchanges import SUBAGENT_CALL_PREFIX
from turnward.protocol.formats.chat.history import entry_of
from turnward.protocol.message import Message
from turnward.protocol.settings import BuiltinName, Settings
from turnward.runtime.agent.builtins import BuiltinFlow, arguments_of, spec_of
from turnward.runtime.agent.functions import FunctionTool
from turnward.runtime.agent.loop import Agent
from turnward.runtime.agent.model_context import ModelContext
from turnward.runtime.agent.output import Output
from turnward.runtime.agent.schemas import SchemaChecker
from turnward.runtime.agent.subagents import Subagents
from turnward.runtime.agent.toolbox import CallStep, Tool, Toolbox
from turnward.runtime.flows import Conclusion
from turnward.runtime.flows.answer import Answer, terms_of
from turnward.runtime.flows.generation import Generation
from turnward.runtime.flows.inbox import Inbox
from turnward.runtime.flows.verification import Verification


class SessionHistory(NamedTuple):
    """A turn's way to its session's history."""

    earlier: Callable[[], Awaitable[list[list[Entry]]]]
    """Gives its exchanges, oldest first."""
    save_so_far: Callable[[list[Entry]], trio.Event]
    """Stores the turn's own in case the process dies. The event is set when that is over."""


class AgentFlow:
    """A `start` command: an answer, after any tools, in a conversation that it may add to."""

    def __init__(
        self,
        generation: Generation,
        verification: Verification,
        command: Start,
        subagents: Subagents,
        inbox: Inbox,
        history: SessionHistory,
        output: Output | None,
    ) -> None:
        self._command = command
        self._subagents = subagents
        self._history = history
        self._output = output
        self._retries = generation.settings.output_retries
        checker = SchemaChecker(verification.trusted, generation.routing.grant.tenant)
        tools = self._tools(generation.settings, checker)
        self._toolbox = Toolbox(tools, generation.settings, inbox, self._save_so_far)
        self._agent = Agent(generation, verification, self._toolbox, output.schema if output else None)
        self._context = ModelContext(command.system)
        self._entries_noted = 1
        """How many entries the turn is known to have added, of which the first is the user's message."""
        self._steps_of_subagents = 0
        """How many of them are in the conversation."""
        entries = self._context.entries
        terms = terms_of(command, verification)
        subagent = subagents(self._agent, 0, entries) if terms else None
        request = self._agent.request(entries)
        self._answer = Answer(generation, verification, request, terms, agent=self._agent, subagent=subagent)

    async def run(self, turn: ModelTurn) -> Conclusion:
        message = self._command.message
        if isinstance(message, str):
            message = Message("user", message)
        if message is None:
            self._context.begin_with(map(entry_of, self._command.messages or ()))
        else:
            self._context.go_on_from(await self._history.earlier(), entry_of(message))
        if self._output:
            conclusion = await self._shaped(turn, self._output)
        else:
            conclusion = await self._answered(turn)
        return self._with_exchange(conclusion, conclusion.text)

    async def _answered(self, turn: ModelTurn) -> Conclusion:
        """If the server refuses the history, ask again with less of it. The steps so far stay."""
        while True:
            try:
                conclusion = await self._answer.run(turn)
            except (TurnwardError, ExceptionGroup) as raised:
                if not self._mend_the_history(worst_leaf(raised)):
                    raise
            else:
                self._context.note_a_reply()
                return conclusion
            turn.meter.allow_another_call()
            self._answer.begin_again(turn)

    def _mend_the_history(self, error: BaseException) -> bool:
        self._note_the_steps()
        if not isinstance(error, TurnwardError):
            return False
        if error.code == "context_overflow" or error.failure.status == 413:
            return self._context.make_smaller()
        return error.code == "upstream_error" and self._context.withhold_a_result()

    def _note_the_steps(self) -> None:
        """Add sub-agents' calls to the conversation. Any new step shows that the server took the history."""
        if new := self._new_steps_of_subagents():
            self._context.entries += _as_our_own(new)
            self._steps_of_subagents += len(new)
        added = len(self._context.added or ())
        if added > self._entries_noted:
            self._context.note_a_reply()
            self._entries_noted = added

    def _new_steps_of_subagents(self) -> list[CallStep]:
        return [step for step in self._toolbox.begun if step.by_a_subagent][self._steps_of_subagents :]

    def _save_so_far(self) -> trio.Event:
        exchange = self._context.added or []
        if new := self._new_steps_of_subagents():
            exchange += _as_our_own(new)
        return self._history.save_so_far([*unbound(exchange), Entry.of("assistant", UNANSWERED)])

    async def _shaped(self, turn: ModelTurn, output: Output) -> Conclusion:
        """Among candidates the shape is a check. A lone answer is asked for again, with its fault."""
        await output.require_a_schema()
        tried = 0
        while True:
            conclusion = await self._answered(turn)
            try:
                return replace(conclusion, output=await output.value_of(conclusion.text))
            except TurnwardError as error:
                if conclusion.reply and not conclusion.reply.whole:
                    raise TurnwardError("bad_output", "The output limit cut the answer short.") from None
                if self._answer.terms or tried >= self._retries:
                    raise
                self._answer.take_back(turn, output.feedback(conclusion.text, error))
                tried += 1

    def so_far(self, stop: Stop) -> Conclusion:
        saved = self._answer.so_far(stop)
        has_no_answer = stop.outcome == "failed" or (stop.outcome == "timed_out" and not saved.text)
        if has_no_answer and not self._toolbox.begun:
            return saved  # It adds nothing, so that the same message can be sent again.
        if saved.text and stop.code != "context_overflow":
            self._context.note_a_reply()
        return self._with_exchange(saved, "" if stop.code == "bad_output" else saved.text)

    def _tools(self, settings: Settings, checker: SchemaChecker) -> list[Tool]:
        """Those that the owner runs, the caller's functions, and the built-in ones."""
        command = self._command
        tools = [Tool(spec, partial(checker.require_arguments, spec)) for spec in command.tool_specs()]
        tools += [_own(FunctionTool(function)) for function in self._subagents.functions]
        tools += [self._builtin(name) for name in dict.fromkeys(settings.builtin_tools)]
        if unknown := set(command.approve) - {tool.spec.name for tool in tools}:
            raise TurnwardError(
                "bad_tool", f"`approve` names {min(unknown)!r}, which is not a tool of this turn."
            )
        return [tool._replace(needs_approval=tool.spec.name in command.approve) for tool in tools]

    def _with_exchange(self, conclusion: Conclusion, said: str) -> Conclusion:
        self._note_the_steps()
        context = self._context
        added = context.added
        if added is None:
            return conclusion
        hit = conclusion.hit
        reply = conclusion.reply
        if hit and hit.stream == "answer":
            said = said[: hit.start]
        answer = Entry.of("assistant", said or UNANSWERED)
        if reply and reply.whole and self._toolbox.tools:  # Only then is reasoning sent back.
            answer.blocks[:0] = _thoughts_to_keep(reply)
            answer.asides = reply.asides if any(map(is_bound, answer.blocks)) else []
        exchange = [*added, answer]
        if self._steps_of_subagents or context.accepted != context.tried:  # What was signed has changed.
            exchange = unbound(exchange)
        return replace(conclusion, exchange=exchange, revision=context.accepted)

    def _builtin(self, name: BuiltinName) -> Tool:
        async def require_arguments(turn: ModelTurn, arguments: str) -> None:
            arguments_of(name, arguments)

        async def run(turn: ModelTurn, arguments: str) -> str:
            return await BuiltinFlow(self._agent, self._subagents, name, arguments).as_tool(turn)

        return Tool(spec_of(name), require_arguments, run, builtin=True)


def _as_our_own(steps: list[CallStep]) -> list[Entry]:
    """Sub-agents' calls, as if the agent had made them. A step stays whole: Gemini signs its first call."""
    entries = []
    for step in steps:
        made = Entry("assistant", [])
        results = Entry("user", [])
        for call, output in zip(step.calls, step.outputs, strict=True):
            call_id = SUBAGENT_CALL_PREFIX + uuid.uuid4().hex[:16]  # Sub-agents' own ids may clash.
            made.blocks.append(replace(call, id=call_id))
            results.blocks.append(replace(output, call_id=call_id))
        entries += [made, results]
    return entries


def _thoughts_to_keep(reply: Completion) -> list[AnyBlock]:
    """They go before the answer's text, so one that is signed after other blocks would no longer hold."""
    leading = list(takewhile(lambda block: isinstance(block, Thought), reply.blocks))
    later = reply.blocks[len(leading) :]
    return leading + [block for block in later if isinstance(block, Thought) and not is_bound(block)]


def _own(function: FunctionTool) -> Tool:
    async def require_arguments(turn: ModelTurn, arguments: str) -> None:
        function.read(arguments)

    async def run(turn: ModelTurn, arguments: str) -> str:
        return await function.call(arguments, turn.timeline.traceparent())

    return Tool(function.spec, require_arguments, run)
