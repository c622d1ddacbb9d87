"""Looks over a run's settings: those that it cannot honour, and those that came from its folder."""

import json
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

import msgspec

from turnward.protocol.errors import TurnwardError
from turnward.protocol.runs import RunLimits
from turnward.protocol.settings import Route, Settings
from turnward.runtime.runs.destinations import url_set_for
from turnward.runtime.runs.ways import OWN_URLS, shown
from turnward.runtime.settings.secrets import keys_of_route
from turnward.runtime.settings.sources import Loaded, flatten

TO_TRUST = "Pass --trust-folder if you wrote it."
_NOT_FOR_A_RUN = {
    "quota.tokens": "Use --max-tokens.",
    "quota.cost": "Use --max-cost.",
    "quota.turns": "Use --max-requests, or limits.turns for how many run at once.",
    "quota.period_s": "Use --max-time.",
    "max_steps": "Use --max-requests.",
    "track.enabled": "Use --max-stops or --check.",
}
_NEVER_WEAKER = ("alarm", "sound", "nudge", "phrases", "retry_penalty", "reasoning_chars")
_WEAKER_IF_LOWER = ("window", "max_unit", "long_unit")
_WEAKER_WORDS = ("report", "selected", "patient", "rice")
_OFF_AT_ZERO = ("_chars", "_lines")
_AGENTS_KEYS = {
    "OPENAI": ("CODEX_API_KEY",),
    "ANTHROPIC": ("ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"),
}


def remarks_on(loaded: Loaded, changed: Mapping[str, Any], limits: RunLimits) -> Iterator[str]:
    """`changed` has the settings that were changed at run time, which win over all others."""
    values = flatten(msgspec.to_builtins(loaded.settings))
    for key, advice in _NOT_FOR_A_RUN.items():
        if key in loaded.sources and values[key] not in (None, False):
            yield f"The setting {key} does nothing in a run. {advice}"
    for key, source in loaded.withheld.items():
        yield f"{key} in {source} is not used, since it would run a command of this folder's. {TO_TRUST}"
    of_the_folder = {key: values.get(key) for key in loaded.of_the_folder if key not in changed}
    for key, value in of_the_folder.items():
        if _weakens_the_guard(key, value):
            yield f"{loaded.sources[key]} weakens the guard: {key} = {json.dumps(value)}."
        elif _bears_on_a_limit(key, limits):
            yield f"{loaded.sources[key]} bears on a limit: {key} = {json.dumps(value)}."
    for key, value in changed.items():
        if _weakens_the_guard(key, value):
            yield f"A change that was made on the page weakens the guard: {key} = {json.dumps(value)}."


def _weakens_the_guard(key: str, value: object) -> bool:
    if key == "limits.remembered_steps":
        return isinstance(value, int) and value < Settings().limits.remembered_steps
    section, _, name = key.partition(".")
    if section != "guard" or name in _NEVER_WEAKER:
        return False
    usual = getattr(Settings().guard, name)
    if isinstance(value, bool):
        return not value
    if not isinstance(value, int | float):
        return value in _WEAKER_WORDS
    if name in _WEAKER_IF_LOWER:
        return bool(value < usual)
    is_off = value == 0 and name.endswith(_OFF_AT_ZERO)
    return bool(is_off or usual is None or value > usual)


def _bears_on_a_limit(key: str, limits: RunLimits) -> bool:
    is_a_price = "prices" in key.split(".") or key in ("currency", "price_table")
    return key == "limits.grace_ms" or (is_a_price and limits.cost is not None)


def require_keys_stay_put(loaded: Loaded, environment: Mapping[str, str]) -> None:
    """Refuse a server that only the folder names, if it would get a key of the agent's that is another's."""
    settings = loaded.settings
    routes: dict[str, Route] = {"": settings, "verifier.": settings.verifier}
    routes |= {f"routes.{name}.": route for name, route in settings.routes.items()}
    for prefix, route in routes.items():
        named_by = f"{prefix}base_url" if route.base_url else "base_url"
        url = route.base_url or settings.base_url
        if url and named_by in loaded.of_the_folder and _gets_anothers_key(url, route, environment):
            source = loaded.sources[named_by]
            message = f"{source} would send the agent's own key to {shown(url)}. {TO_TRUST}"
            raise TurnwardError("bad_setting", message)


def _gets_anothers_key(url: str, route: Route, environment: Mapping[str, str]) -> bool:
    meant_for = {vendor: url_set_for(vendor, environment) or own for vendor, own in OWN_URLS.items()}
    others = [vendor for vendor, own in meant_for.items() if _origin(own) != _origin(url)]
    if route.client_credentials:
        return len(others) == len(meant_for)
    sent = " ".join([url, *keys_of_route(route), *route.headers.values(), json.dumps(route.params)])
    names = [name for vendor in others for name in (f"{vendor}_API_KEY", *_AGENTS_KEYS.get(vendor, ()))]
    keys = (environment.get(name, "").strip() for name in names)
    return any(key in sent for key in keys if len(key) >= 8)


def _origin(url: str) -> tuple[str, str]:
    return urlsplit(url.strip().lower())[:2]
