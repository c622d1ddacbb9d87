"""One call of a built-in tool, by our own agent or by one outside."""

import dataclasses
from contextlib import suppress

import msgspec

from turnward.actors.turn.model_turn import ModelTurn
from turnward.protocol import codec
from turnward.protocol.codec import without
from turnward.protocol.commands import Compare, Criteria, Select, Track
from turnward.protocol.conversation import Entry
from turnward.protocol.errors import Failure, Stop, TurnwardError
from turnward.protocol.results import Graded
from turnward.protocol.settings import BuiltinName
from turnward.runtime.agent.builtins import BUILTINS, Arguments, BestAnswer, Choice, Lookup, Pair, Question
from turnward.runtime.agent.candidates import SubagentFor
from turnward.runtime.agent.functions import as_text
from turnward.runtime.agent.loop import Agent
from turnward.runtime.flows.answer import Answer, Terms
from turnward.runtime.flows.base import Conclusion, Flow
from turnward.runtime.flows.inbox import Inbox
from turnward.runtime.flows.judging import JudgingFlow, ListingFlow
from turnward.runtime.flows.verification import Verification
from turnward.runtime.settings.per_turn import verify_settings_with


class BuiltinFlow:
    """One call of a built-in tool, as a flow. Its text is the tool's result, as JSON."""

    def __init__(self, agent: Agent, subagent_for: SubagentFor, name: BuiltinName, arguments: str) -> None:
        self._agent = agent
        self._subagent_for = subagent_for
        self._name = name
        self._arguments = arguments
        self._inner: Flow | None = None
        self._turn: ModelTurn | None = None

    async def run(self, turn: ModelTurn) -> Conclusion:
        given = codec.decode(self._arguments.strip() or "{}", BUILTINS[self._name].arguments)
        self._turn = turn
        self._inner = self._flow(given, turn)
        return self._as_result(await self._inner.run(turn), turn)

    def so_far(self, stop: Stop) -> Conclusion:
        """The best so far, as every other door gives it."""
        if self._inner and self._turn:
            with suppress(TurnwardError):  # Nothing had been graded.
                return self._as_result(self._inner.so_far(stop), self._turn)
        return Conclusion()

    def _as_result(self, conclusion: Conclusion, turn: ModelTurn) -> Conclusion:
        result = conclusion.result
        if result is None:
            return Conclusion()
        if isinstance(result, Graded) and not turn.context.tool:  # Then the turn's spend is all its own.
            result.usage = turn.meter.usage
        if self._name == "verify_answer":
            best = BestAnswer(*(getattr(result, field) for field in BestAnswer.__struct_fields__))
            return Conclusion(text=as_text(best))
        if isinstance(result, Graded) and result.grading == "none" and result.error:
            raise TurnwardError.of(result.error)
        return Conclusion(text=as_text(result))

    async def as_tool(self, turn: ModelTurn) -> str:
        """Run it in a child turn of an agent's, and give what the model is to read."""
        texts = []

        async def work() -> None:
            texts.append((await self.run(turn)).text)

        stop = await turn.run(work)
        if not texts:
            raise TurnwardError.of(stop.error or Failure(stop.outcome, stop.outcome))
        return texts[0]

    def _flow(self, given: Arguments, turn: ModelTurn) -> Flow:
        verification = self._agent.verification.for_a_tool()
        fields = {"turn": turn.context.turn, **msgspec.to_builtins(given)}
        match given:
            case Question():
                return self._best_answer(verification, given, turn.context.depth)
            case Lookup(template=template):
                named = template if isinstance(template, str) and template else None
                command = Criteria(turn=turn.context.turn, name=named, template=template is True)
                return ListingFlow(command, trusted=False)
            case Choice():
                return JudgingFlow(verification, codec.validated(fields, Select), Inbox())
            case Pair():
                return JudgingFlow(verification, codec.validated(fields, Compare), Inbox())
        return JudgingFlow(verification, codec.validated(fields, Track), Inbox())

    def _best_answer(self, verification: Verification, asked: Question, depth: int) -> Answer:
        own = without(msgspec.to_builtins(asked), "question") | {"context": asked.context}
        options = verify_settings_with(verification.settings.verify, own)
        # Its candidates get no built-in tool, so it cannot recurse.
        toolbox = self._agent.toolbox.only(lambda tool: options.generation == "subagent" and not tool.builtin)
        agent = dataclasses.replace(self._agent, toolbox=toolbox, output=None)
        entries = [Entry.of("user", "\n\n".join(filter(None, [asked.context, asked.question])))]
        subagent = self._subagent_for(agent, depth, entries)
        rubric = verification.rubric(options.criteria if asked.criteria else None)
        terms = Terms(options, rubric, problem=asked.question)
        return Answer(agent.generation, verification, agent.request(entries), terms, subagent=subagent)
