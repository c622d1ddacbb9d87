"""Gives a turn its agent: the tools it was asked for, wired to the turn."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from msgspec import Struct, structs

from turnward.actors.model_turn import ModelTurn
from turnward.protocol.chat import Message, ToolSpec
from turnward.protocol.errors import TurnwardError
from turnward.protocol.results import Verdict
from turnward.protocol.settings import BuiltinName, Patch
from turnward.runtime.agent import builtins
from turnward.runtime.agent.candidates import source_for
from turnward.runtime.agent.loop import Agent
from turnward.runtime.agent.toolbox import Tool, Toolbox
from turnward.runtime.flows.best_of import best_of
from turnward.runtime.functions import FunctionTool, as_text
from turnward.runtime.job import Job


def equip(job: Job, declared: Iterable[ToolSpec], names: Iterable[BuiltinName], guard: Patch) -> Agent:
    def own(function: FunctionTool) -> Tool:
        return Tool(function.spec, lambda turn, arguments: function.call(arguments))

    async def run_builtin(name: BuiltinName, turn: ModelTurn, arguments: str) -> str:
        child, results = turn.child(silent=True), []

        async def work() -> None:
            results.append(await call_builtin(agent, child, name, arguments))

        stop = await child.run(work)
        if not results:
            raise TurnwardError(stop.outcome, stop.error.message if stop.error else stop.outcome)
        return as_text(results[0])

    tools = [
        *(Tool(spec, None) for spec in declared),
        *(own(FunctionTool(function)) for function in job.extras.tools),
        *(Tool(builtins.SPECS[name], partial(run_builtin, name), True) for name in dict.fromkeys(names)),
    ]
    agent = Agent(job, Toolbox(job, tools), guard, job.extras.relay)
    return agent


async def call_builtin(agent: Agent, turn: ModelTurn, name: BuiltinName, arguments: str) -> Struct:
    job = agent.job

    async def answer(turn: ModelTurn, asked: builtins.Question) -> Verdict:
        options = structs.replace(job.settings.verify, n=asked.n or job.settings.verify.n)
        # Its candidates get no built-in tool, so it cannot recurse.
        tools = agent.toolbox.without_builtins() if options.generation == "subagent" else Toolbox(job, ())
        question = "\n\n".join(filter(None, [asked.context, asked.question]))
        source = source_for(replace(agent, toolbox=tools), turn.depth, options)([Message("user", question)])
        case = job.case(asked.question, job.rubric(None), asked.context)
        return (await best_of(job, turn, [source] * options.n, case, options))[0]

    return await builtins.invoke(job, turn, name, arguments, answer)
