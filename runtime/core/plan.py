"""From a command to its turn and its flow. A dry run gets its stand-ins here, and runs the same flow."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from turnward.actors.turn.meter import Meter
from turnward.actors.turn.model_turn import Completer, Context, ModelTurn, Timeline
from turnward.actors.turn.sink import Sink
from turnward.actors.upstream.client import DryRun, Upstream
from turnward.protocol.commands import (
    Assessing,
    Attempts,
    Compare,
    Criteria,
    Forward,
    Generating,
    Invoke,
    Opening,
    Select,
    Start,
    Track,
    kind_of_command,
)
from turnward.protocol.conversation import ModelRequest
from turnward.protocol.presets import checks_of, over_preset, preset_named
from turnward.protocol.settings import Route, Settings
from turnward.protocol.tenancy import SessionKey
from turnward.runtime.agent.builtins import BuiltinFlow
from turnward.runtime.agent.flow import AgentFlow, SessionHistory
from turnward.runtime.agent.functions import found_by, function_check
from turnward.runtime.agent.loop import Agent
from turnward.runtime.agent.output import Output, OwnersCheck
from turnward.runtime.agent.schemas import SchemaChecker
from turnward.runtime.agent.subagents import Provider, Subagents, no_subagent
from turnward.runtime.agent.toolbox import Toolbox
from turnward.runtime.core.actors import Actors
from turnward.runtime.core.conversations import Conversations
from turnward.runtime.core.observers import Observers
from turnward.runtime.flows import Flow
from turnward.runtime.flows.answer import ProxyFlow
from turnward.runtime.flows.checks import Check, DryExaminers, Examiners
from turnward.runtime.flows.generation import Generation
from turnward.runtime.flows.judging import JudgingFlow, ListingFlow
from turnward.runtime.flows.live import Caller, LiveTurn
from turnward.runtime.flows.math_processes import MathVerify
from turnward.runtime.flows.verification import Verification
from turnward.runtime.settings.overrides import section_patch, settings_for
from turnward.runtime.settings.routing import NoServers, Routing


class _Parts(NamedTuple):
    """All that reaches outside the process, for each of which a dry run has a stand-in."""

    upstream: Completer
    routing: type[Routing]
    examiners: type[Examiners]
    providers: Mapping[str, Provider | None]


@dataclass(frozen=True)
class Planner:
    """Makes the turn and the flow of each command."""

    settings: Callable[[], Settings]
    actors: Actors
    upstream: Upstream
    conversations: Conversations
    providers: Mapping[str, Provider]
    math: MathVerify
    observers: Observers

    def plan(
        self, command: Opening, session: SessionKey, caller: Caller, sink: Sink
    ) -> tuple[LiveTurn, Flow]:
        """The turn and its flow. Raises for a command that cannot be carried out, before its turn starts."""
        command, caller = self._with_its_preset(command, caller)
        if command.tenant_quota:
            caller = caller.with_grant(caller.grant.with_quota(command.tenant_quota, self.settings()))
        part = caller.run_part
        batch = caller.batch_row.batch if caller.batch_row else None
        whole = part or batch
        if command.dry_run:
            # The providers' names are still known, and `spawn` stands in for each.
            never_called = dict.fromkeys(self.providers)
            parts = _Parts(DryRun(self.upstream.pricing), NoServers, DryExaminers, never_called)
        else:
            parts = _Parts(batch or self.upstream, Routing, Examiners, self.providers)
        meter = Meter(command.max_calls, command.max_tokens)
        if whole and not command.dry_run:
            meter.budgets += whole.budgets
        turn = ModelTurn(
            Context(caller.grant, session, command.turn, run=part.run.id if part else None),
            sink,
            meter,
            Timeline.begin(kind_of_command(command), lambda span: self.observers.traceparent_of(live, span)),
            parts.upstream,
            whole.work if whole else None,
        )
        settings = settings_for(self.settings(), command, caller.route, caller.grant)
        live: LiveTurn = LiveTurn(command, settings, turn, caller.grant.tenant or caller.account)
        return live, self._flow(live, caller, parts)

    def _with_its_preset(self, command: Opening, caller: Caller) -> tuple[Opening, Caller]:
        """A token that is bound to a preset needs no `checks` for those that the operator put in it."""
        grant = caller.grant
        if not (isinstance(command, Start) and (name := grant.preset or command.preset)):
            return command, caller
        preset = preset_named(name, self.settings())
        if grant.preset:
            caller = caller.with_grant(replace(grant, checks=grant.checks + checks_of(preset)))
        functions = [getattr(function, "__name__", "") for function in caller.tools]
        return over_preset(replace(command, preset=name), preset, functions), caller

    def _priced_model(self, own: Route | None) -> str | None:
        """A caller's own route that has prices stands in for the top level's."""
        return own.model if own and own.prices and own.model else self.settings().model

    def _flow(self, live: LiveTurn, caller: Caller, parts: _Parts) -> Flow:
        command = live.command
        settings = live.settings
        actors = self.actors
        original = command.original if isinstance(command, Forward) else None
        routing = parts.routing(settings, original, caller.grant, self._priced_model(caller.route))
        if command.model:
            routing.require_allowed(command.model)
        checks = [function_check(function) for function in caller.checks]
        output = None
        if isinstance(command, Start) and command.output is not None:
            checker = SchemaChecker(caller.trusted, caller.grant.tenant)
            owners_check = OwnersCheck(live.turn, live.inbox) if command.check_output else None
            output = Output(command.output, caller.output_type, checker, owners_check)
            checks.insert(0, Check("output", output.fault_in, vouches=False))
        if command.dry_run:
            output = None  # A placeholder has no shape.
        if command.dry_run and isinstance(command, Assessing):
            command = replace(command, engine="turnward")  # llm-verifier makes its own requests.
        finder = caller.finder and partial(found_by, caller.finder)
        row = caller.batch_row.data if caller.batch_row else None
        verification = Verification(
            selector=actors.selector,
            tracker=actors.tracker,
            routing=routing,
            trusted=caller.trusted,
            examiners=parts.examiners(
                self.settings(), self.math, caller.grant, caller.route, checks, finder, row
            ),
        )
        generation = Generation(
            generator=actors.generator,
            stream_guard=actors.guard,
            alarm=actors.alarm,
            routing=routing,
            guard_overrides=section_patch(command.guard) if isinstance(command, Generating) else {},
            # A proxy's client sees the error, and has a retry policy of its own.
            retries=0 if isinstance(command, Forward) else settings.limits.retries,
            params=command.params if isinstance(command, Start) else {},
        )
        match command:
            case Start():
                subagents = Subagents(parts.providers, caller.tools)
                history = SessionHistory(
                    partial(self.conversations.exchanges_before, live),
                    partial(self.conversations.save_so_far, live),
                )
                return AgentFlow(generation, verification, command, subagents, live.inbox, history, output)
            case Forward():
                request = ModelRequest(original=command.original)
                if caller.run_part and not command.dry_run:
                    request = caller.run_part.take_in(live.key, request)
                return ProxyFlow(generation, verification, command, request)
            case Invoke():
                agent = Agent(generation, verification, Toolbox((), settings, live.inbox))
                return BuiltinFlow(agent, no_subagent, command.tool, command.arguments)
            case Select() | Compare() | Track():
                return JudgingFlow(verification, command, live.inbox)
            case Attempts():
                assert caller.flow
                return caller.flow(verification)
        assert isinstance(command, Criteria)
        return ListingFlow(command, caller.trusted)
