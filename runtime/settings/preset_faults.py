"""Finds a preset's faults while the operator is there to mend them, and not at some visitor's turn."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from turnward.criteria import library
from turnward.protocol.codec import patched
from turnward.protocol.commands import SECTIONS, Start
from turnward.protocol.errors import TurnwardError
from turnward.protocol.message import Opaque
from turnward.protocol.options import given_in
from turnward.protocol.presets import OPTIONS, checks_of, preset_named
from turnward.protocol.schemas import schema_fault
from turnward.protocol.settings import Settings

_NAME = re.compile(r"[\w-]{1,200}")


def require_sound(settings: Settings) -> None:
    """Refuse what would be wrong in any turn, as the settings are loaded."""
    for name, options in settings.presets.items():
        with _naming(name):
            if not _NAME.fullmatch(name):
                raise ValueError("A preset's name has only letters, digits, `_` and `-`.")
            if unknown := options.keys() - OPTIONS.keys():
                raise ValueError(f"A preset cannot hold `{min(unknown)}`. It takes: {', '.join(OPTIONS)}.")
            preset = preset_named(name, settings)
            _require_sound_tools(preset)
            if preset.output is not None:
                _require_a_schema(preset.output, "`output`")
            for section in SECTIONS:
                if isinstance(keys := getattr(preset, section), dict):
                    patched(getattr(settings, section), keys)


def require_whole(name: str, settings: Settings) -> None:
    """Refuse a preset that names what this process lacks, before a token is bound to it.

    Elsewhere that may be no fault: a Python caller can add tools, and another command may not use the preset.
    """
    preset = preset_named(name, settings)
    builtins = given_in(preset, ["builtin_tools"]).get("builtin_tools", settings.builtin_tools)
    with _naming(name):
        if unknown := set(preset.approve) - {*builtins, *(spec.name for spec in preset.tool_specs())}:
            raise ValueError(f"`approve` names {min(unknown)!r}, which is not among its tools.")
        if unknown := set(checks_of(preset)) - settings.checks.keys():
            raise ValueError(f"There is no check {min(unknown)!r} under `checks`.")
        if isinstance(preset.verify, dict) and "criteria" in preset.verify:
            library.load(preset.verify["criteria"], paths=True)


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except (TurnwardError, ValueError) as error:
        raise TurnwardError("bad_setting", f"In `presets.{name}`: {error}") from None


def _require_sound_tools(preset: Start) -> None:
    specs = preset.tool_specs()
    for name, count in Counter(spec.name for spec in specs).items():
        if count > 1:
            raise ValueError(f"Two tools are named {name!r}.")
    for spec in specs:
        _require_a_schema(spec.parameters, f"`parameters` of {spec.name!r}")


def _require_a_schema(schema: Opaque, what: str) -> None:
    if fault := schema_fault(schema, None):
        raise ValueError(f"{what} is not a JSON Schema: {fault}")
