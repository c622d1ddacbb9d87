"""Presets: the operator's named tables of a turn's options, and how a turn's own are laid over one."""

from typing import Any, get_args

from msgspec.structs import replace

from turnward.protocol.codec import merged, validated, without
from turnward.protocol.commands import Start
from turnward.protocol.errors import TurnwardError
from turnward.protocol.message import Opaque
from turnward.protocol.options import options_in
from turnward.protocol.settings import BuiltinName, Patch, Settings

_OF_ONE_TURN = ("turn", "session", "tenant", "message", "messages", "replaces", "detach", "traceparent")
OPTIONS = without(options_in(Start), *_OF_ONE_TURN, "tenant_quota", "preset", "check_output")
"""What a preset may hold."""

_DISTRUST = """\
You are a careful agent who does not trust a first answer, least of all your own.

- For a question whose answer matters and can be wrong, call verify_answer before you reply.
- Before you use or hand over an important result, state what would make it right, and score it against \
those criteria with verifier_select or verifier_compare. verifier_criteria lists ready-made ones.
- On a long task, call verifier_track every few steps. If it advises stopping, change your approach or \
say that you are stuck.
- A score under 0.8, or no score, is not verification. Revise, or tell the user what is in doubt.
- Do not spend verification on small talk or on trivial steps."""

_SHIPPED = {"deep_verifier": {"system": _DISTRUST, "builtin_tools": list(get_args(BuiltinName))}}


def presets_in(settings: Settings) -> dict[str, Patch]:
    """The operator's, and the one that ships with turnward, whose keys the operator may change."""
    return merged(_SHIPPED, settings.presets)


def preset_named(name: str, settings: Settings) -> Start:
    """A preset, as a command that has only its options."""
    presets = presets_in(settings)
    if name not in presets:
        message = f"There is no preset {name!r}. There are: {', '.join(presets)}."
        raise TurnwardError("bad_message", message)
    return validated(presets[name] | {"turn": name, "message": ""}, Start, "bad_setting")


def checks_of(preset: Start) -> tuple[str, ...]:
    return tuple(preset.verify.get("checks", ())) if isinstance(preset.verify, dict) else ()


def is_a_presets_rubric(criteria: object, settings: Settings) -> bool:
    """Whether the operator named it in a preset. Then it may be a path, whoever asks for that preset."""
    sections = [preset.get("verify") for preset in settings.presets.values()]
    return any(isinstance(verify, dict) and verify.get("criteria") == criteria for verify in sections)


def over_preset(command: Start, preset: Start, functions: list[str]) -> Start:
    """The command, with what it leaves out taken from the preset.

    It can add to the preset's prompt, tools and approvals, but take none away. A tool of its own, or one of
    the caller's `functions`, takes the place of the preset's tool of that name.
    """
    options = {name: _option(name, getattr(command, name), getattr(preset, name)) for name in OPTIONS}
    own_tools = {*functions, *(spec.name for spec in command.tool_specs())}
    declared = zip(preset.tools, preset.tool_specs(), strict=True)
    other_tools: list[Opaque] = [tool for tool, spec in declared if spec.name not in own_tools]
    options["tools"] = [*other_tools, *command.tools]
    options["approve"] = [*preset.approve, *command.approve]
    options["system"] = "\n\n".join(filter(None, [preset.system, command.system])) or None
    return replace(command, **options)


def _option(name: str, own: Any, of_the_preset: Any) -> Any:
    if own == OPTIONS[name].default:
        return of_the_preset
    if name == "builtin_tools":
        return (*(of_the_preset or ()), *own)
    if name == "output" or not isinstance(of_the_preset, dict):
        return own
    if own is True:  # The section is on, as the preset has it.
        own = {} if name == "verify" else {"enabled": True}
    return merged(of_the_preset, own) if isinstance(own, dict) else own
