"""From a command to the work of its turn."""

from collections.abc import Awaitable, Callable

from turnward.protocol.commands import Compare, Criteria, Invoke, Select, Start, Track
from turnward.runtime.agent.equip import call_builtin, equip
from turnward.runtime.agent.history import Histories
from turnward.runtime.chat import Chat
from turnward.runtime.flows import judging
from turnward.runtime.functions import as_text
from turnward.runtime.job import Job

Work = Callable[[], Awaitable[None]]


def plan(job: Job, histories: Histories) -> Work:
    """Raises for a command that cannot be carried out, before its turn starts."""
    command = job.command
    if isinstance(command, Start):
        return Chat(job, command, histories).run
    if isinstance(command, Select | Compare):
        job.rubric(command.criteria)

    async def work() -> None:
        match command:
            case Select():
                judging.conclude(job, "verdict", await judging.select(job, job.turn, command))
            case Compare():
                judging.conclude(job, "comparison", await judging.compare(job, job.turn, command))
            case Track():
                judging.conclude(job, "curve", await judging.track(job, job.turn, command))
            case Criteria():
                job.result["criteria"] = judging.criteria(command, paths=job.extras.trusted)
            case Invoke():
                result = await call_builtin(equip(job, (), (), {}), job.turn, command.tool, command.arguments)
                job.turn.text = as_text(result)

    return work
