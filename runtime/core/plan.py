"""From a command to its flow, which gets the references that it uses."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from turnward.protocol.commands import Compare, Criteria, Forward, Generating, Invoke, Select, Start, Track
from turnward.runtime.agent.candidates import Provider, Subagents, completions_only
from turnward.runtime.agent.exchange import Exchange
from turnward.runtime.agent.invocation import Invocation
from turnward.runtime.agent.loop import Agent
from turnward.runtime.agent.output import Output
from turnward.runtime.agent.own_checks import found_by, function_check
from turnward.runtime.agent.toolbox import Toolbox
from turnward.runtime.core.conversations import Conversations
from turnward.runtime.core.crew import Crew
from turnward.runtime.flows.base import Flow
from turnward.runtime.flows.checks import Check
from turnward.runtime.flows.forward import Forwarding
from turnward.runtime.flows.generation import Generation
from turnward.runtime.flows.judging import Judging, Listing
from turnward.runtime.flows.live import Caller, LiveTurn
from turnward.runtime.flows.verification import Verification
from turnward.runtime.settings.per_turn import switch
from turnward.runtime.settings.routing import Routing


@dataclass(frozen=True)
class Planner:
    crew: Crew
    conversations: Conversations
    providers: Mapping[str, Provider]

    def plan(self, live: LiveTurn, caller: Caller) -> Flow:
        """Raises for a command that cannot be carried out, before its turn starts."""
        command, settings, crew = live.command, live.settings, self.crew
        routing = Routing(
            settings, command.original if isinstance(command, Forward) else None, caller.grant.routes
        )
        if command.model:
            routing.require_allowed(command.model)
        checks, output = [function_check(function) for function in caller.checks], None
        if isinstance(command, Start) and command.output is not None:
            output = Output(command.output, caller.output_type, trusted=caller.may_read_files)
            checks.insert(0, Check("output", output.fault_in, vouches=False))
        verification = Verification(
            selector=crew.selector,
            tracker=crew.tracker,
            routing=routing,
            may_read_files=caller.may_read_files,
            dry_run=command.dry_run,
            own_checks=checks,
            own_finder=caller.finder and partial(found_by, caller.finder),
        )
        generation = Generation(
            generator=crew.generator,
            guard=crew.guard,
            alarm=crew.alarm,
            routing=routing,
            guard_overrides=switch(command.guard) if isinstance(command, Generating) else {},
            # A proxy's client sees the error, and has a retry policy of its own.
            retries=0 if isinstance(command, Forward) else settings.limits.retries,
            dry_run=command.dry_run,
            params=command.params if isinstance(command, Start) else {},
        )
        match command:
            case Start():
                subagents = Subagents(self.providers, caller.tools)
                earlier = partial(self.conversations.entries, live.turn.context.session)
                return Exchange(generation, verification, command, subagents, live.inbox, earlier, output)
            case Forward():
                return Forwarding(generation, verification, command)
            case Invoke():
                agent = Agent(generation, verification, Toolbox((), settings, live.inbox))
                return Invocation(agent, completions_only, command.tool, command.arguments)
            case Select() | Compare() | Track():
                return Judging(verification, command, live.inbox)
        assert isinstance(command, Criteria)
        return Listing(command, caller.may_read_files)
