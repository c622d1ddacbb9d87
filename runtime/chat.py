"""A `start` command: a guarded answer, after any tools, and the best of several if it is verified."""

from msgspec.structs import replace

from turnward.actors.model_turn import ModelTurn
from turnward.actors.selector.actor import strategy_name
from turnward.actors.selector.verdict import ungraded
from turnward.protocol.calls import Case
from turnward.protocol.chat import Completion, Message, transcript
from turnward.protocol.commands import Start
from turnward.protocol.errors import TurnwardError
from turnward.protocol.events import Discard
from turnward.protocol.results import Verdict
from turnward.protocol.settings import Settings
from turnward.runtime.agent.builtins import BUILTINS, DEEP_VERIFIER
from turnward.runtime.agent.candidates import source_for
from turnward.runtime.agent.equip import equip
from turnward.runtime.agent.history import Histories
from turnward.runtime.agent.stop_loss import tracked
from turnward.runtime.flows.best_of import NoSurvivor, best_of
from turnward.runtime.flows.judging import conclude
from turnward.runtime.job import Job
from turnward.runtime.options import switch

STOPPED = "[This reply was stopped.]"
REFUSALS = {"context_overflow", "upstream_error", "bad_message"}
"""Kept in the history, an exchange that met one of these would fail every later turn too."""


def is_verified(settings: Settings, command: Start) -> bool:
    return settings.auto_verify if command.verify is None else command.verify is not False


class Chat:
    def __init__(self, job: Job, command: Start, histories: Histories) -> None:
        self._job, self._command, self._histories = job, command, histories
        settings, relay = job.settings, job.extras.relay
        self._options = settings.verify
        builtins = () if relay else BUILTINS if command.preset else settings.builtin_tools
        self._agent = equip(job, command.tool_specs(), builtins, switch(command.guard))
        self._has_tools = bool(self._agent.toolbox.tools or (relay and relay.body.get("tools")))
        self._auto = settings.auto_verify and command.verify is not False
        self._verified = is_verified(settings, command)
        if self._verified:
            self._rubric = job.rubric(
                command.verify.get("criteria") if isinstance(command.verify, dict) else None
            )
            self._source = source_for(self._agent, 0, self._options)

    async def run(self) -> None:
        job, turn, command = self._job, self._job.turn, self._command
        prompts = (DEEP_VERIFIER if command.preset else None, command.system)
        messages = [Message("system", text) for text in prompts if text]
        messages += command.messages or self._histories.read(turn.session)
        mine = len(messages)
        if command.message is not None:
            messages.append(
                Message("user", command.message) if isinstance(command.message, str) else command.message
            )
        remember, reply = command.message is not None, Message("assistant")
        try:
            answer = await self._answer(messages)
            turn.text = answer.text
            if self._has_tools:  # Only then is reasoning sent back, so only then is it worth its room.
                reply = replace(answer.as_message(), tool_calls=None)
            job.result.update(finish_reason=answer.finish_reason, tool_calls=answer.tool_calls)
        except TurnwardError as error:
            remember &= error.code not in REFUSALS
            raise
        finally:
            if remember:
                said = turn.text[: turn.hit.start] if turn.hit and turn.hit.stream == "answer" else turn.text
                reply.content = said or STOPPED  # Some servers insist that roles alternate.
                self._histories.append(turn.session, [*messages[mine:], reply])

    async def _answer(self, messages: list[Message]) -> Completion:
        if not self._verified:
            return await tracked(self._agent, self._job.turn, messages)
        by_subagents = self._options.generation == "subagent" and not self._auto
        if by_subagents or not self._has_tools:
            return await self._all_at_once(messages)
        turn = self._job.turn
        try:
            draft = await tracked(self._agent, turn, messages, draft=True)
        finally:
            turn.text = turn.text if turn.hit else ""  # A draft is not the answer, even of a stopped turn.
        return draft if draft.tool_calls else await self._challenge(draft, messages)

    async def _all_at_once(self, messages: list[Message]) -> Completion:
        """With no tool to wait for, the draft is simply the first of the candidates."""
        job, options = self._job, self._options
        sources = [self._source(messages)] * options.n
        if self._auto and options.include_draft:
            sources[0] = lambda turn: self._agent.generate(turn, messages, final=True)
        try:
            return self._chosen(*await best_of(job, job.turn, sources, self._case(messages), options))
        except NoSurvivor as error:
            if job.extras.relay and error.unfit:  # A proxy's client must get a refusal as it came.
                index, reply = error.unfit
                texts = [reply.text if i == index else None for i in range(options.n)]
                return self._chosen(ungraded(texts, strategy_name(options, 1), error.failure), reply)
            job.turn.text, job.turn.hit = error.lost.text, error.lost.hit
            raise

    async def _challenge(self, draft: Completion, messages: list[Message]) -> Completion:
        """Set other answers against the draft. If that fails, the draft stands."""
        job, turn, options = self._job, self._job.turn, self._options

        async def as_it_is(child: ModelTurn) -> Completion:
            return draft

        sources = [self._source(messages)] * options.n
        if options.include_draft:
            sources[0] = as_it_is
        else:
            turn.emit(Discard(stream="answer", keep=0, candidate=0, step=turn.step))
        try:
            verdict, best = await best_of(job, turn, sources, self._case(messages), options)
            if verdict.grading != "none" or options.include_draft:
                return self._chosen(verdict, best)
            cause = verdict.error
        except TurnwardError as error:
            cause = error.failure.brief()
        assert cause
        spent = cause.code == "over_budget"
        return self._chosen(
            ungraded([draft.text], strategy_name(options, 1), cause, over_budget=spent), draft
        )

    def _case(self, messages: list[Message]) -> Case:
        return self._job.case(transcript(messages), self._rubric, self._options.context)

    def _chosen(self, verdict: Verdict, best: Completion) -> Completion:
        conclude(self._job, "verdict", verdict)
        return best
