"""From a command's own options to the settings that its turn runs with."""

from typing import Any

from msgspec.structs import replace

from turnward.protocol.codec import patched
from turnward.protocol.commands import Assessing, Generating, Invoke, Opening, Start
from turnward.protocol.settings import Patch, Route, Settings, VerifierSettings, VerifySettings
from turnward.protocol.tenancy import Grant
from turnward.runtime.settings.routing import given_in

_NO_SERVER = {name: getattr(Route(), name) for name in Route.__struct_fields__ if name != "model"}


def switch(option: Patch | bool | None) -> Patch:
    """A section given as true or false is its `enabled` key."""
    return {"enabled": option} if isinstance(option, bool) else option or {}


def settings_for(base: Settings, command: Opening, route: Route | None, grant: Grant) -> Settings:
    """The turn's own options, laid over the runtime's settings."""
    own = _given(command, "model", "timeout_ms", "max_output_tokens")
    if route and route.base_url:  # Nothing that we hold was given for that server.
        keyless = {
            name: replace(named, api_key=None, api_key_env=None, headers={})
            for name, named in base.routes.items()
            if not named.base_url
        }
        base = replace(
            base,
            **_NO_SERVER,
            routes=base.routes | keyless,
            verifier=_for_another_server(base.verifier, command),
        )
    own |= given_in(route) if route else {}
    if isinstance(command, Invoke) and command.tool == "verify_answer":
        return replace(base, **own, verifier=replace(base.verifier, **_given(command, "timeout_ms")))
    if not isinstance(command, Generating):  # Here the verifier is the only model, so the options are its.
        if route and route.base_url:
            own.setdefault("model", base.verifier.model or base.model)
        elif _leaves_the_verifiers_server(command.model, base, grant):
            base = replace(base, verifier=replace(base.verifier, **_NO_SERVER))
        return replace(base, verifier=patched(base.verifier, own))
    patched(base.guard, switch(command.guard))  # Only to refuse a bad one now. StreamGuard applies it.
    verifier = replace(base.verifier, **_given(command, "timeout_ms"))
    verify = drawing(base.verify, command.verify if isinstance(command.verify, dict) else {})
    track = base.track
    if isinstance(command, Start) and command.track is not None:
        track = patched(track, {"enabled": True} | switch(command.track))
    own |= _given(command, "temperature", "auto_verify", "builtin_tools", "max_steps", "tool_timeout_ms")
    return replace(base, **own, verify=verify, verifier=verifier, track=track)


def _leaves_the_verifiers_server(model: str | None, base: Settings, grant: Grant) -> bool:
    """A route has its own server. So has a model that a token lists, since `routes` name none on this one."""
    if model in base.routes:
        return True
    has_its_own = base.verifier.base_url not in (None, base.base_url)
    return has_its_own and grant.routes is not None and model not in (None, base.verifier.model)


def _for_another_server(verifier: VerifierSettings, command: Opening) -> VerifierSettings:
    """A verifier with a server of its own keeps it, if it only judges what that other server writes."""
    return (
        verifier if verifier.base_url and isinstance(command, Generating) else replace(verifier, **_NO_SERVER)
    )


def options_of(settings: Settings, command: Assessing) -> VerifySettings:
    """Its candidates are given, so nothing about drawing them applies."""
    own = _given(command, "context", "strategy", "n_evaluations", "pivots", "seed", "answer_after", "checks")
    return replace(settings.verify, accept=None, refine=False, **own)


def drawing(base: VerifySettings, patch: Patch) -> VerifySettings:
    """Unless `n` is given too, it grows to let each of `models` answer."""
    options = patched(base, patch)
    return options if "n" in patch else replace(options, n=max(options.n, len(options.models)))


def _given(source: object, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(source, name, None)) is not None}
