"""Hands an operation to llm-verifier itself, in a subprocess, because its threads cannot be cancelled."""

import importlib.util
import os
import subprocess
import sys
from typing import Any

import msgspec
import trio

from turnward.actors.kernel.shares import FairLimiter
from turnward.actors.kernel.tasks import one_per_run
from turnward.actors.selector.strategies import best_first
from turnward.actors.tracker import advise
from turnward.actors.turn.budget import Bill
from turnward.actors.turn.model_turn import ModelTurn
from turnward.protocol.actor_messages import Case
from turnward.protocol.commands import Compare, Select, Track
from turnward.protocol.errors import Failure, TurnwardError
from turnward.protocol.formats.failures import without_key
from turnward.protocol.options import given_in
from turnward.protocol.results import Comparison, Curve, Spend, Verdict, winner_of
from turnward.protocol.settings import TrackSettings
from turnward.runtime.processes.tree import run_tree

MAX_PROCESSES = 16
MAX_PRINTED_BYTES = 2**20
_processes = one_per_run("llm-verifier processes", lambda: FairLimiter(MAX_PROCESSES))
_CAVEAT = Failure("official_engine", "llm-verifier turns some failures into ties, and does not report them.")


class _Printed(msgspec.Struct):
    scores: list[float | None] = []
    spend: Spend = msgspec.field(default_factory=Spend)
    error: str | None = None


async def select(turn: ModelTurn, case: Case, command: Select, texts: list[str]) -> Verdict:
    given = given_in(command, ["n_evaluations", "pivots", "seed"])
    answer = await _call(turn, case, "select", [texts], _rubric(case) | given)
    ranking = best_first(answer.scores)
    return Verdict(
        index=ranking[0],
        best=texts[ranking[0]],
        score=None,  # Its scores are preferences within the pool, and say nothing absolute.
        verified=False,
        reason=f"llm-verifier's pivot tournament preferred it, at {answer.scores[ranking[0]]:.2f}.",
        strategy="official",
        candidates=texts,
        ranking=ranking,
        scores=answer.scores,
        **_graded(answer),
    )


async def compare(turn: ModelTurn, case: Case, command: Compare, pair: list[str]) -> Comparison:
    options = _rubric(case) | {"n_evaluations": command.n_evaluations or 1}
    answer = await _call(turn, case, "compare", pair, options)
    a, b = [score or 0.0 for score in answer.scores]
    return Comparison(
        reward_a=a,
        reward_b=b,
        winner=winner_of(a, b),
        reason="Rewards from llm-verifier, in one order only.",
        **_graded(answer),
    )


async def track(
    turn: ModelTurn, case: Case, command: Track, checkpoints: list[int], settings: TrackSettings
) -> Curve:
    options = {"checkpoint_steps": checkpoints, "n_evaluations": command.n_evaluations or 1}
    answer = await _call(turn, case, "track", [command.steps], options)
    advice = advise(answer.scores, settings)
    return Curve(
        checkpoint_steps=checkpoints,
        scores=answer.scores,
        done=advice == "done",
        advice=advice,
        **_graded(answer),
    )


def _rubric(case: Case) -> dict[str, Any]:
    return {"criteria": case.rubric.criteria, "ground_truth_note": case.rubric.note}


def _graded(answer: _Printed) -> dict[str, Any]:
    return {"grading": "partial", "error": _CAVEAT, "calls": answer.spend.calls}


async def _call(
    turn: ModelTurn, case: Case, operation: str, texts: list[Any], options: dict[str, Any]
) -> _Printed:
    if not importlib.util.find_spec("llm_verifier"):
        raise TurnwardError("no_engine", "engine: official needs turnward's `official` extra.")
    if case.targets[0].api != "chat":
        raise TurnwardError("unsupported", "engine: official needs a verifier that speaks Chat Completions.")
    verifier = case.verifier
    problem = "\n\n".join(filter(None, [case.problem, case.context]))
    request = {
        "operation": operation,
        "arguments": [problem, *texts],
        "options": options,
        "route": case.targets[0],
    }
    spend = Spend(estimated=True)  # What it spent before a kill is unknown.
    try:
        with trio.move_on_after(verifier.timeout_ms / 1000) as deadline:
            async with _processes().place_for(turn.context.grant.tenant):
                done = await run_tree(
                    [sys.executable, "-P", os.path.join(os.path.dirname(__file__), "official_child.py")],
                    msgspec.json.encode(request),
                    last_bytes=MAX_PRINTED_BYTES,
                    stderr=subprocess.DEVNULL,
                )
        if deadline.cancelled_caught:
            raise TurnwardError("timeout", f"llm-verifier passed timeout_ms ({verifier.timeout_ms}).")
        if done.status:
            raise TurnwardError("official_engine", f"llm-verifier exited with status {done.status}.")
        answer = msgspec.json.decode(done.output, type=_Printed)
        spend = answer.spend
    finally:
        target = case.targets[0]
        turn.meter.settle(Bill("verifier", target.model, spend.priced(target.prices)))
    if answer.error:
        failure = Failure("official_engine", f"llm-verifier failed: {answer.error}")
        raise TurnwardError.of(without_key(failure, case.targets[0].secrets))
    return answer
