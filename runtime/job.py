"""One command being carried out: its turn, the settings it runs with, and its result so far."""

from dataclasses import dataclass, field
from typing import Any

import trio
from msgspec.structs import replace

from turnward.actors.model_turn import ModelTurn
from turnward.protocol.calls import Case
from turnward.protocol.codec import patched
from turnward.protocol.commands import Opening, Start
from turnward.protocol.events import Ended
from turnward.protocol.results import Rubric
from turnward.protocol.settings import Patch, Route, Settings
from turnward.runtime.crew import Crew


@dataclass(frozen=True)
class Extras:
    """What only code in this process can give a turn."""

    trusted: bool = False
    """Criteria may be a path."""
    route: Route | None = None


@dataclass(eq=False)
class Job:
    crew: Crew
    command: Opening
    extras: Extras
    settings: Settings
    turn: ModelTurn
    result: dict[str, Any] = field(default_factory=dict)
    """Fields of `ended`."""
    ended: Ended | None = None
    finished: trio.Event = field(default_factory=trio.Event)

    def case(self, problem: str, rubric: Rubric, context: str = "") -> Case:
        verifier, dry_run = self.settings.verifier, self.command.dry_run
        if dry_run:
            verifier = replace(verifier, base_url=None, api_key=None)
        else:
            route = self.settings.verifier_route()
            verifier = replace(verifier, **{name: getattr(route, name) for name in Route.__struct_fields__})
        idle = self.settings.idle_timeout_ms
        return Case(
            problem=problem,
            context=context,
            rubric=rubric,
            verifier=verifier,
            idle_timeout_ms=idle,
            dry_run=dry_run,
        )


def guard_overrides(command: Start) -> Patch:
    return {"enabled": command.guard} if isinstance(command.guard, bool) else command.guard or {}


def settings_for(base: Settings, command: Opening, route: Route | None) -> Settings:
    """The turn's own options, laid over the runtime's settings."""
    own = _given(command, "model", "timeout_ms", "max_output_tokens")
    if route and route.base_url:
        own = {"api_key": None, "dialect": None} | own
    if route:
        own = own | _given(route, *Route.__struct_fields__)
    if isinstance(command, Start):
        patched(base.guard, guard_overrides(command))  # To refuse now. StreamGuard applies them.
        verify = patched(base.verify, command.verify if isinstance(command.verify, dict) else {})
        verifier = replace(base.verifier, **_given(command, "timeout_ms"))
        return replace(base, **own, **_given(command, "temperature"), verify=verify, verifier=verifier)
    raise NotImplementedError


def _given(source: object, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(source, name, None)) is not None}
