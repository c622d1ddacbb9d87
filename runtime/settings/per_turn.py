"""From a command's own options to the settings that its turn runs with."""

from typing import Any

from msgspec.structs import replace

from turnward.protocol.codec import patched
from turnward.protocol.commands import Assessing, Generating, Opening, Start
from turnward.protocol.settings import Patch, Route, Settings, VerifySettings


def switch(option: Patch | bool | None) -> Patch:
    """A section given as true or false is its `enabled` key."""
    return {"enabled": option} if isinstance(option, bool) else option or {}


def settings_for(base: Settings, command: Opening, route: Route | None) -> Settings:
    """The turn's own options, laid over the runtime's settings."""
    own = _given(command, "model", "timeout_ms", "max_output_tokens")
    own |= _given(route, *Route.__struct_fields__)
    if route and route.base_url:  # Our key was not given for that server.
        own = {"api_key": None, "dialect": None} | own
    if not isinstance(command, Generating):  # Here the verifier is the only model, so the options are its.
        if route and route.base_url:
            own.setdefault("model", base.verifier.model or base.model)
            base = replace(base, api_key=None, dialect=None)
        return replace(base, verifier=patched(base.verifier, own))
    patched(base.guard, switch(command.guard))  # Only to refuse a bad one now. StreamGuard applies it.
    verifier = replace(base.verifier, **_given(command, "timeout_ms"))
    if route and route.base_url and not verifier.base_url:
        verifier = replace(verifier, api_key=None)
    verify = patched(base.verify, command.verify if isinstance(command.verify, dict) else {})
    track = base.track
    if isinstance(command, Start) and command.track is not None:
        track = patched(track, {"enabled": True} | switch(command.track))
    own |= _given(command, "temperature", "auto_verify", "builtin_tools", "max_steps", "tool_timeout_ms")
    return replace(base, **own, verify=verify, verifier=verifier, track=track)


def options_of(settings: Settings, command: Assessing) -> VerifySettings:
    return replace(
        settings.verify, **_given(command, "context", "strategy", "n_evaluations", "pivots", "seed")
    )


def _given(source: object, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(source, name, None)) is not None}
