"""From a command to its flow, which gets the references that it uses."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from turnward.protocol.commands import Compare, Criteria, Forward, Invoke, Select, Start, Track
from turnward.protocol.settings import Patch
from turnward.runtime.agent.candidates import Provider, Subagents, completions_only
from turnward.runtime.agent.exchange import Exchange
from turnward.runtime.agent.invocation import Invocation
from turnward.runtime.agent.loop import Agent
from turnward.runtime.agent.toolbox import Toolbox
from turnward.runtime.core.crew import Crew
from turnward.runtime.flows.base import Flow
from turnward.runtime.flows.forward import Forwarding
from turnward.runtime.flows.generation import Generation
from turnward.runtime.flows.judging import Judging, Listing
from turnward.runtime.flows.live import Caller, LiveTurn
from turnward.runtime.flows.verification import Verification
from turnward.runtime.settings.per_turn import switch
from turnward.runtime.state.history import Histories


@dataclass(frozen=True)
class Planner:
    crew: Crew
    histories: Histories
    providers: Mapping[str, Provider]

    def plan(self, live: LiveTurn, caller: Caller) -> Flow:
        """Raises for a command that cannot be carried out, before its turn starts."""
        command, settings, crew = live.command, live.settings, self.crew
        verification = Verification(
            crew.selector, crew.tracker, settings, caller.may_read_files, command.dry_run
        )

        def generation(guard: Patch | bool | None, retries: int = settings.limits.retries) -> Generation:
            return Generation(
                crew.generator, crew.guard, crew.alarm, settings, switch(guard), retries, command.dry_run
            )

        match command:
            case Start():
                subagents = Subagents(self.providers, caller.tools)
                earlier = partial(self.histories.read, live.turn.context.session)
                return Exchange(
                    generation(command.guard), verification, command, subagents, live.inbox, earlier
                )
            case Forward():  # Its client sees the error, and has a retry policy of its own.
                return Forwarding(generation(command.guard, retries=0), verification, command)
            case Invoke():
                agent = Agent(generation(None), verification, Toolbox((), settings, live.inbox))
                return Invocation(agent, completions_only, command.tool, command.arguments)
            case Select() | Compare() | Track():
                return Judging(verification, command, live.inbox)
        assert isinstance(command, Criteria)
        return Listing(command, caller.may_read_files)
