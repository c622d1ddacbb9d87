"""Where candidates come from: a bare completion, or a sub-agent."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from turnward.actors.guard.hits import raise_hit
from turnward.actors.guard.watch import Watch
from turnward.actors.kernel.tasks import first_leaf
from turnward.actors.model_turn import ModelTurn
from turnward.protocol.chat import Completion, Message
from turnward.protocol.errors import TurnwardError
from turnward.protocol.events import Delta
from turnward.protocol.settings import VerifySettings
from turnward.runtime.agent.loop import Agent
from turnward.runtime.agent.stop_loss import tracked
from turnward.runtime.agent.toolbox import Toolbox
from turnward.runtime.flows.best_of import Source
from turnward.runtime.functions import as_text, no_exit
from turnward.runtime.job import Provider, Subtask

ROLE = Message(
    "system",
    "You are one of several agents who answer independently. Work the task out yourself, and end with "
    "your complete final answer: it is the only thing that will be read.",
)


def source_for(parent: Agent, depth: int, options: VerifySettings) -> Callable[[list[Message]], Source]:
    """Raises if sub-agents are asked for and cannot be had. It never falls back to `raw`."""
    job, name = parent.job, options.subagent_provider
    if options.generation == "raw":
        return lambda messages: lambda turn: parent.generate(turn, messages, final=True)
    if name != "spawn" and name not in job.extras.providers:
        known = ", ".join(["spawn", *job.extras.providers])
        raise TurnwardError(
            "unknown_provider", f"There is no sub-agent provider {name!r}. There are: {known}."
        )
    if job.extras.foreign_agent:
        raise TurnwardError(
            "no_parent_turn",
            "`generation: subagent` needs a parent turn, and this agent runs outside turnward.",
        )
    if depth >= job.settings.limits.depth:
        raise TurnwardError(
            "too_deep", f"Sub-agents may nest {job.settings.limits.depth} deep (limits.depth)."
        )
    toolbox = parent.toolbox if options.subagent_tools else Toolbox(job, ())
    agent = replace(parent, toolbox=toolbox)

    async def subagent(messages: list[Message], turn: ModelTurn) -> Completion:
        turn.depth = depth + 1
        if name == "spawn" or job.command.dry_run:
            return await tracked(agent, turn, [ROLE, *messages])
        return await _provided(job.extras.providers[name], agent, turn, [ROLE, *messages])

    return lambda messages: partial(subagent, messages)


async def _provided(provider: Provider, agent: Agent, turn: ModelTurn, messages: list[Message]) -> Completion:
    """Its text comes whole, so it is guarded whole."""
    tools = [function for function in agent.job.extras.tools if function.__name__ in agent.toolbox.tools]
    try:
        with no_exit():
            text = as_text(await provider(Subtask(messages, tools, turn.candidate or 0)) or "")
    except Exception as raised:
        error = first_leaf(raised)
        raise TurnwardError(
            "provider_failed", f"The sub-agent failed: {type(error).__name__}: {error}"
        ) from None
    guard = await agent.arm(turn)
    watch = Watch(guard, "answer")
    finding = watch.feed(text) or watch.finish()
    turn.text = text[: finding.offset] if finding and guard.action != "report" else text
    turn.emit(Delta(stream="answer", text=turn.text, candidate=turn.candidate))
    if finding and raise_hit(turn, agent.job.crew.alarm, guard, "answer", finding, retry=False).cancelled:
        raise TurnwardError("guarded", f"The answer began to loop ({finding.rule}).")
    return Completion(text=text, finish_reason="stop")
