"""The verifier as tools: what each takes and gives, and the flow that carries out a call.

Our own agent and the MCP server both use them.
"""

import dataclasses
from contextlib import suppress
from functools import cache
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct

from turnward.actors.turn.model_turn import ModelTurn
from turnward.protocol import codec
from turnward.protocol.codec import without
from turnward.protocol.commands import Compare, Criteria, Select, Track
from turnward.protocol.conversation import Entry
from turnward.protocol.errors import Failure, Stop, TurnwardError
from turnward.protocol.message import ToolSpec
from turnward.protocol.options import TO_SELECT, TO_VERIFY_ANSWER, also_takes, description_of
from turnward.protocol.results import (
    Comparison,
    CriteriaListing,
    Curve,
    Dropped,
    Graded,
    Grading,
    NoWinner,
    Spend,
    StopReason,
    Verdict,
)
from turnward.protocol.settings import (
    BuiltinName,
    Evaluations,
    VerifySettings,
)
from turnward.runtime.agent.functions import as_text, schema_of
from turnward.runtime.agent.loop import Agent
from turnward.runtime.agent.subagents import SubagentFor
from turnward.runtime.flows import Conclusion, Flow
from turnward.runtime.flows.answer import Answer, VerifyTerms
from turnward.runtime.flows.inbox import Inbox
from turnward.runtime.flows.judging import JudgingFlow, ListingFlow
from turnward.runtime.flows.verification import Verification
from turnward.runtime.settings.overrides import verify_settings_with

Problem = Annotated[str, Meta(description="The task, stated in full.")]
CriteriaArgument = Annotated[
    str | dict[str, str] | list[str],
    Meta(description="A rubric's name (see verifier_criteria), a map of name to description, or a list."),
]


class Arguments(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """The base of a tool's arguments. Its subclasses have no docstrings, which a model would be sent."""


@also_takes(VerifySettings, TO_VERIFY_ANSWER)
class Question(Arguments, kw_only=True):
    question: Annotated[str, Meta(min_length=1, description="A question that stands alone.")]
    context: Annotated[str, Meta(description="Facts that the answer needs.")] = ""
    criteria: CriteriaArgument | None = None


@also_takes(VerifySettings, TO_SELECT)
class Choice(Arguments, kw_only=True):
    problem: Problem
    candidates: Annotated[list[str], Meta(min_length=1, max_length=64)]
    criteria: CriteriaArgument | None = None


class Pair(Arguments, kw_only=True):
    problem: Problem
    trajectory_a: str
    trajectory_b: str
    context: str | None = None
    n_evaluations: Annotated[int, Meta(ge=1, le=8)] | None = None
    criteria: CriteriaArgument | None = None


class Trajectory(Arguments, kw_only=True):
    problem: Problem
    steps: Annotated[list[str], Meta(description="Each step so far, with what it showed.")]
    checkpoint_steps: (
        Annotated[list[int], Meta(description="Steps to score, from 1. By default all.")] | None
    ) = None
    context: str | None = None
    n_evaluations: Evaluations | None = None


class Lookup(Arguments, kw_only=True):
    template: Annotated[bool | str, Meta(description="A rubric's name, or true for a blank one.")] = False


class BestAnswer(Struct):
    best: str
    index: int
    score: float | None
    reason: str
    candidates: list[str]
    verified: bool
    grading: Grading
    drawn: int
    stopped: StopReason
    votes: dict[str, int] | None
    passed: list[bool | None] | None
    models: list[str | None] | None
    dry_run: bool
    usage: Spend | None
    abstained: int
    truncated: list[int]
    dropped: list[Dropped]
    error: Failure | None
    no_winner: NoWinner | None


class Builtin(NamedTuple):
    """One built-in tool: what a model is told of it, what it takes, and what it gives."""

    description: str
    arguments: type[Arguments]
    result: type[Struct]


BUILTINS: dict[BuiltinName, Builtin] = {
    "verify_answer": Builtin(
        "Generate several independent answers to a question and return the best, with a score from 0 to 1.",
        Question,
        BestAnswer,
    ),
    "verifier_select": Builtin("Score candidates against criteria, and choose the best.", Choice, Verdict),
    "verifier_compare": Builtin("Score two attempts at one task against each other.", Pair, Comparison),
    "verifier_track": Builtin(
        "Score whether the steps so far already complete a task, and advise to continue or stop.",
        Trajectory,
        Curve,
    ),
    "verifier_criteria": Builtin("List the ready-made rubrics, or show one.", Lookup, CriteriaListing),
}


@cache
def spec_of(name: BuiltinName) -> ToolSpec:
    """Made once, so that it is the same bytes in every request and the server's prefix cache holds."""
    tool = BUILTINS[name]
    schema = schema_of(tool.arguments)
    for argument, declared in schema["properties"].items():
        is_described = any("description" in part for part in (declared, *declared.get("anyOf", ())))
        if not is_described and (description := description_of(VerifySettings, argument)):
            declared["description"] = description
    return ToolSpec(name, tool.description, schema)


def arguments_of(name: BuiltinName, text: str) -> Arguments:
    arguments: Arguments = codec.decode(text.strip() or "{}", BUILTINS[name].arguments)
    return arguments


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
        given = arguments_of(self._name, self._arguments)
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
        terms = VerifyTerms(options, rubric, problem=asked.question)
        return Answer(agent.generation, verification, agent.request(entries), terms, subagent=subagent)
