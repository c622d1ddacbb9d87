"""The verifier as tools. The agent loop and the MCP server both use these definitions."""

from functools import cache
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from turnward.protocol.conversation import ToolSpec
from turnward.protocol.options import TO_SELECT, TO_VERIFY_ANSWER, also_takes, description_of
from turnward.protocol.results import Comparison, CriteriaListing, Curve, Grading, Spend, StopReason, Verdict
from turnward.protocol.settings import (
    BuiltinName,
    Evaluations,
    VerifySettings,
)
from turnward.runtime.agent.shapes import schema_of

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


DEEP_VERIFIER = """\
You are a careful agent who does not trust a first answer, least of all your own.

- For a question whose answer matters and can be wrong, call verify_answer before you reply.
- Before you use or hand over an important result, state what would make it right, and score it against \
those criteria with verifier_select or verifier_compare. verifier_criteria lists ready-made ones.
- On a long task, call verifier_track every few steps. If it advises stopping, change your approach or \
say that you are stuck.
- A score under 0.8, or no score, is not verification. Revise, or tell the user what is in doubt.
- Do not spend verification on small talk or on trivial steps."""
