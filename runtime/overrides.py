"""Settings changed at run time. They live in the ledger, by dotted key, and win over flags and files."""

from collections.abc import Mapping
from typing import Any

import msgspec

from turnward.criteria import library
from turnward.protocol.codec import patched
from turnward.protocol.errors import TurnwardError
from turnward.protocol.settings import Patch, Settings
from turnward.runtime.config import flatten, nested

_SECTIONS = ("guard.", "verify.", "track.")
_KEYS = {
    "auto_verify",
    "builtin_tools",
    "idle_timeout_ms",
    "max_output_tokens",
    "max_steps",
    "temperature",
    "timeout_ms",
    "tool_timeout_ms",
    "verifier.form",
    "verifier.reasoning",
    "verifier.scale",
}
"""No route, key, limit or rule of access is among them."""
MAX_VALUE_CHARS = 200_000


def apply(base: Settings, overrides: Mapping[str, Any]) -> Settings:
    for key in overrides:
        if key not in _KEYS and not key.startswith(_SECTIONS):
            raise TurnwardError("bad_setting", f"`{key[:80]}` is not a setting that can change at run time.")
    settings = patched(base, nested(overrides))
    if "verify.criteria" in overrides:
        library.load(settings.verify.criteria, paths=False)
    return settings


def checked(base: Settings, overrides: Mapping[str, Any], patch: Patch) -> dict[str, Any]:
    """The patch by dotted key, if all of it is valid. A null takes a change back."""
    changes = flatten(patch)
    for section in [key for key, value in changes.items() if value is None and f"{key}." in _SECTIONS]:
        del changes[section]
        changes = {key: None for key in overrides if key.startswith(f"{section}.")} | changes
    if len(repr(changes)) > MAX_VALUE_CHARS:
        raise TurnwardError("too_large", f"A patch may hold {MAX_VALUE_CHARS} characters.")
    if unknown := changes.keys() - flatten(msgspec.to_builtins(base)).keys():
        raise TurnwardError("bad_setting", f"There is no setting `{min(unknown)[:80]}`.")
    apply(base, {key: value for key, value in {**overrides, **changes}.items() if value is not None})
    return changes
