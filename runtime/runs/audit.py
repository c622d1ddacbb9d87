"""Looks over a run's settings: those that it cannot honour, and those that came from its folder."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from turnward.protocol.runs import RunLimits
from turnward.protocol.settings import Prices, Route, Settings
from turnward.runtime.runs.ways import shown
from turnward.runtime.settings.sources import IS_IGNORED, Loaded, flatten

TO_TRUST = "Pass --trust-folder if you wrote it."
_NOT_FOR_A_RUN = {
    "quota.tokens": "Use --max-tokens.",
    "quota.cost": "Use --max-cost.",
    "quota.turns": "Use --max-requests, or limits.turns for how many run at once.",
    "quota.period_s": "Use --max-time.",
    "max_steps": "Use --max-requests.",
    "track.enabled": "Use --max-stops or --check.",
}
_ONLY_FLAGS = (
    "max-cost",
    "max-requests",
    "max-time",
    "max-stops",
    "strict",
    "check",
    "report",
    "attempts",
    "jobs",
)
_NEVER_WEAKER = ("alarm", "sound", "nudge", "phrases", "retry_penalty", "reasoning_chars")
_WEAKER_IF_LOWER = ("window", "max_unit", "long_unit")
_WEAKER_WORDS = ("report", "selected", "patient", "rice")
_OFF_AT_ZERO = ("_chars", "_lines")
_OF_THE_OUTCOME = ("limits.grace_ms", "check_timeout_ms")
_OF_THE_RECORD = ("home", "broker_url", "records_ttl_s", "notify_timeout_ms")
_SHOWN_PRICES = 6


def servers_named(loaded: Loaded) -> Iterator[str]:
    """Where requests will go because of our settings: the top-level server, and any that the folder names."""
    for prefix, route in routes_of(loaded.settings).items():
        key = f"{prefix}base_url"
        if route.base_url and (not prefix or key in loaded.of_the_folder):
            which = (
                f"Requests for {prefix.removeprefix('routes.').removesuffix('.')}" if prefix else "Requests"
            )
            yield f"{which} go to {shown(route.base_url)}, which is the {key} in {loaded.sources[key]}."


def ignored_variables(loaded: Loaded) -> Iterator[str]:
    """One such as TURNWARD_MAX_COST must not pass for a limit."""
    for variable in loaded.ignored:
        flag = variable.lower().removeprefix("turnward_").replace("_", "-")
        advice = f" Use --{flag}." if flag in _ONLY_FLAGS else ""
        yield f"{IS_IGNORED % variable}.{advice}"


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
        elif key in _OF_THE_OUTCOME:
            yield f"{loaded.sources[key]} bears on a limit: {key} = {json.dumps(value)}."
        elif key in _OF_THE_RECORD:
            yield f"{loaded.sources[key]} sets {key}, which bears on the record or on who is told."
    if limits.cost:
        yield from _remarks_on_prices(loaded, values)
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


def _remarks_on_prices(loaded: Loaded, values: Mapping[str, Any]) -> Iterator[str]:
    deciding = {"currency", "price_table", *(["model"] if loaded.settings.prices else [])}
    keys = [key for key in loaded.of_the_folder if key in deciding or "prices" in key.split(".")]
    for source in dict.fromkeys(loaded.sources[key] for key in keys):
        given = [f"{key} = {json.dumps(values.get(key))}" for key in keys if loaded.sources[key] == source]
        more = f", and {len(given) - _SHOWN_PRICES} more" if len(given) > _SHOWN_PRICES else ""
        yield f"{source} bears on a limit: {', '.join(given[:_SHOWN_PRICES])}{more}."
    for prefix, route in routes_of(loaded.settings).items():
        for kind in ("input", "output"):
            if route.prices and route.prices != Prices() and f"{prefix}prices.{kind}" not in loaded.sources:
                yield f"{prefix}prices.{kind} is not set, so those tokens count as free."


def routes_of(settings: Settings) -> dict[str, Route]:
    """By how their keys begin."""
    named = {f"routes.{name}.": route for name, route in settings.routes.items()}
    return {"": settings, "verifier.": settings.verifier, **named}
