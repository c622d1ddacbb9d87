"""What each command does inside its turn."""

from collections.abc import Awaitable, Callable

from turnward.protocol.commands import Start
from turnward.runtime.flows.chat import Chat
from turnward.runtime.job import Job

Work = Callable[[], Awaitable[None]]


def plan(job: Job) -> Work:
    """Raises for a command that cannot be carried out, before its turn starts."""
    assert isinstance(job.command, Start)
    return Chat(job, job.command).run
