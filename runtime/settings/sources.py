"""Gathers the settings, by dotted key, from arguments, variables, `.env` and `turnward.toml`."""

import logging
import os
import re
import sys
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_origin

import dotenv
import msgspec

from turnward.protocol import presets
from turnward.protocol.codec import as_meant, merged, validated
from turnward.protocol.commands import SECTIONS
from turnward.protocol.errors import TurnwardError
from turnward.protocol.options import AT_RUN_TIME, Offer, options_in
from turnward.protocol.settings import SECRETS, CheckSettings, Patch, Prices, Route, Settings, ShellCommand
from turnward.protocol.variables import OF_AN_ATTEMPT
from turnward.runtime.settings import preset_faults

log = logging.getLogger("turnward")

_ROUTE_KEYS = "|".join(sorted(Route.__struct_fields__, key=len, reverse=True))
_IN_A_ROUTE = re.compile(rf"routes\.(.+?)\.({_ROUTE_KEYS})(?:\.(.+))?")
_IN_A_ROUTES_VARIABLE = re.compile(rf"routes_(.+?)_(?:({_ROUTE_KEYS})|(params|prices)_(.+))")
_PRESET_KEYS = {name: name for name in presets.OPTIONS} | {
    f"{name}_{key}": f"{name}.{key}" for name, section in SECTIONS.items() for key in options_in(section)
}
"""By their spelling in a variable."""
_IN_A_PRESETS_VARIABLE = re.compile(rf"presets_(.+?)_({'|'.join(_PRESET_KEYS)}|(?:params|tags)_.+)")
_A_CHECK = ShellCommand | CheckSettings
_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}


def flatten(values: Mapping[str, Any], path: tuple[str, ...] = ()) -> dict[str, Any]:
    """Settings by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and not _is_a_value(path, key, value):
            flat |= flatten(value, (*path, key))
        else:
            flat[".".join((*path, key))] = value
    return flat


def _is_a_value(path: tuple[str, ...], key: str, keys: Mapping[str, Any]) -> bool:
    """Whether a map is one value, and not a section. Its keys are then someone else's, and may hold dots."""
    match path:
        case ("routes",):
            return not keys
        case ("presets",):
            if "." in key:
                raise TurnwardError("bad_setting", f"A preset's name cannot hold a dot, as {key!r} does.")
            return not keys
        case ("presets", _) if key in ("output", "tags") or not keys:
            return True
    return key == "criteria" or path[-1:] == ("params",)


def nested(flat: Mapping[str, Any]) -> Patch:
    """Settings by dotted key, as sections again."""
    values: Patch = {}
    for dotted, value in flat.items():
        for key in reversed(_path(dotted)):
            value = {key: value}
        values = merged(values, value)
    return values


def _path(dotted: str) -> list[str]:
    if found := _IN_A_ROUTE.fullmatch(dotted):  # A route's name may have dots in it.
        return ["routes", *filter(None, found.groups())]
    return dotted.split(".", 1 if dotted.startswith("routes.") else -1)


@cache
def all_keys() -> list[str]:
    return [key for key, _ in _keys_and_offers()]


@cache
def run_time_keys() -> set[str]:
    """No route, key, limit or rule of access is among them."""
    return {key for key, offers in _keys_and_offers() if AT_RUN_TIME in offers}


def _keys_and_offers() -> Iterator[tuple[str, tuple[Offer, ...]]]:
    for option in options_in(Settings).values():
        if _is_a_section(option.type):
            for inner in options_in(option.type).values():
                yield f"{option.name}.{inner.name}", option.offers + inner.offers
        else:
            yield option.name, option.offers


def _is_a_section(kind: object) -> bool:
    return hasattr(kind, "__struct_fields__")


def key_of_variable(name: str) -> str | None:
    words = name.lower().removeprefix("turnward_")
    if found := _IN_A_ROUTES_VARIABLE.fullmatch(words):
        return ".".join(["routes", *filter(None, found.groups())])
    if found := _IN_A_PRESETS_VARIABLE.fullmatch(words):
        return f"presets.{found[1]}.{_PRESET_KEYS.get(found[2], found[2].replace('_', '.', 1))}"
    for key in all_keys():
        spelt = key.replace(".", "_")
        if words == spelt:
            return key
        if key.endswith(("params", "prices", "checks")) and words.startswith(f"{spelt}_"):
            return f"{key}.{words.removeprefix(f'{spelt}_')}"
    return None


def is_secret(key: str) -> bool:
    return not SECRETS.isdisjoint(_path(key)[-2:] if ".headers." in f".{key}" else _path(key)[-1:])


def from_text(key: str, text: str) -> Any:
    """A value as typed in a variable or a flag: JSON if it opens with a bracket, else a bare word."""
    kind = _kind_of(key)
    try:
        if kind is Any:
            with suppress(msgspec.DecodeError):
                return msgspec.json.decode(text)
        if key.endswith(".system") and kind == str | None:  # A prompt may open with a bracket.
            return text
        if kind is ShellCommand and not re.match(r'\{\s*"', text):  # `[ -s file ]` is a command, and no list.
            return msgspec.convert(text, kind)
        if text.startswith(("[", "{")) and (not is_secret(key) or key.endswith("headers")):
            return msgspec.json.decode(text)  # It is checked with the rest.
        value = _SWITCHES.get(text.lower(), text) if kind is bool else as_meant(text, kind, key)
        return msgspec.convert(value, kind, strict=False)
    except (ValueError, msgspec.DecodeError) as error:
        hint = ""
        if "`array`" in str(error) or text.startswith("["):
            hint = """. Write a list as JSON, such as '["one", "two"]'"""
        raise TurnwardError("bad_setting", f"Bad value for `{key}`: {error}{hint}") from None


def _kind_of(key: str) -> Any:
    kind: Any = Settings
    path = _path(key)
    match path:
        case ["presets", _, section, _, *_] if section in SECTIONS:
            path = path[2:]  # A section has the same keys there as at the top level.
        case ["presets", _, "params" | "output" | "tags", _, *_]:
            return Any
        case ["presets", _, option] if option in presets.OPTIONS:
            return presets.OPTIONS[option].type
    for part in path:
        if kind == Prices | None:
            kind = Prices
        if kind == _A_CHECK:
            kind = CheckSettings
        if get_origin(kind) is dict:
            kind = get_args(kind)[1]
        elif _is_a_section(kind) and part in options_in(kind):
            kind = options_in(kind)[part].type
        elif kind is not Any:
            raise TurnwardError("bad_setting", f"There is no setting `{key}`.")
    return ShellCommand if kind == _A_CHECK else kind


MAX_FILE_BYTES = 2**20
BORROWED = ("OPENAI_*", "DEEPSEEK_API_KEY")
"""The layers that take a server from another tool's variables."""
IS_IGNORED = "%s is not a setting of turnward, and is ignored"
NOTIFY: tuple[str, ...] = ("notify",)
ALL_COMMANDS = ("notify", "checks", "verify.checks")
"""The settings that have a shell command run."""
_VERIFIERS_URL = "RESEARCH_VERIFIER_BASE_URL"
_FOR_ONE_SERVER = ("api_key", "api_key_env", "dialect", "headers")


class Layer(NamedTuple):
    """The settings that one source gives."""

    name: str
    values: dict[str, Any]
    """By dotted key."""


class Loaded(NamedTuple):
    """The settings, and where each came from."""

    settings: Settings
    sources: dict[str, str]
    """For each key that is not at its default, the layer it came from."""
    of_the_folder: Sequence[str] = ()
    """The keys that came from a file which was only found in the working folder, and not asked for."""
    withheld: Mapping[str, str] = {}
    """The keys that such a file gave but may not, each with the file."""
    ignored: Sequence[str] = ()
    """The `TURNWARD_*` variables of the environment that name no setting."""


def default_home() -> Path:
    """The folder that platformdirs gives, without that package in the core install."""
    chosen = Path(os.environ.get("XDG_STATE_HOME", ""))
    usual = "~/Library/Application Support" if sys.platform == "darwin" else "~/.local/state"
    return (chosen if chosen.is_absolute() else Path(os.path.expanduser(usual))) / "turnward"


def shown(settings: Settings) -> Patch:
    """The settings without their secrets. A URL loses its query, where some servers take a key."""
    flat = flatten(msgspec.to_builtins(settings))
    urls = {key: value.partition("?")[0] for key, value in flat.items() if key.endswith("base_url") and value}
    return nested({key: value for key, value in (flat | urls).items() if not is_secret(key)})


def load(
    arguments: Patch,
    *,
    file: Path | None = None,
    defaults: Layer | None = None,
    untrusted: Sequence[str] = NOTIFY,
) -> Loaded:
    """Gather and check the settings. `defaults` give way to anything that the user has set.

    Whoever made the working folder, or an agent that worked in it, may have written its files. So the
    `untrusted` settings are not taken from them.
    """
    dotenv_values = _read(Path(".env"), lambda path: dotenv.dotenv_values(path, encoding="utf-8-sig"))
    if file and not file.is_file():
        raise TurnwardError("bad_setting", f"There is no settings file {file}.")
    home = {"home": os.fspath(arguments["home"])} if isinstance(arguments.get("home"), os.PathLike) else {}
    toml = file or Path("turnward.toml")
    if unknown := _no_settings_among(dotenv_values):
        raise TurnwardError("bad_setting", f"There is no setting {unknown[0]} (in .env).")
    # These are not refused: Kubernetes, for one, sets TURNWARD_PORT for a service of that name.
    ignored = _no_settings_among(os.environ)
    for variable in ignored:
        log.warning(IS_IGNORED, variable)
    layers = [
        Layer(str(toml), flatten(_read(toml, lambda path: tomllib.loads(path.read_text("utf-8-sig"))))),
        Layer(".env", _ours(dotenv_values)),
        Layer("environment", _ours(os.environ)),
        Layer("arguments", flatten(validated(arguments | home, dict[str, Any], "bad_setting"))),
    ]
    in_the_folder = [layers[1]] if file else layers[:2]
    withheld = _withhold(untrusted, in_the_folder, [layer for layer in layers if layer not in in_the_folder])
    given = {key for layer in layers for key in layer.values}
    variables = {name: value.strip() for name, value in {**dotenv_values, **os.environ}.items() if value}
    layers[:0] = _fallbacks(variables, given)
    if defaults:
        own_verifier = any("verifier.base_url" in layer.values for layer in layers)
        values = {k: v for k, v in defaults.values.items() if not (own_verifier and "verif" in k)}
        layers.insert(0, Layer(defaults.name, values))
    flat: dict[str, Any] = {}
    sources: dict[str, str] = {}
    for layer in layers:
        for key in _given_for_other_servers(flat, layer.values) | _given_for_other_models(flat, layer.values):
            del flat[key]
            del sources[key]
        flat |= layer.values
        sources |= dict.fromkeys(layer.values, layer.name)
    for key, name in list(flat.items()):
        if key.endswith("api_key_env") and isinstance(name, str) and name in variables:
            flat[key.removesuffix("_env")] = variables[name]
    names = [layer.name for layer in in_the_folder]
    if _VERIFIERS_URL not in os.environ:  # Then that layer has it from `.env`, if at all.
        names.append("RESEARCH_VERIFIER_*")
    of_the_folder = [key for key, source in sources.items() if source in names]
    settings = validated(nested(flat), Settings, "bad_setting")
    preset_faults.require_sound(settings)
    return Loaded(settings, sources, of_the_folder, withheld, ignored)


def dotenv_as_written(folder: Path = Path()) -> dict[str, str]:
    """All the variables of `.env`, with no other variable put into their values."""
    values = _read(folder / ".env", partial(dotenv.dotenv_values, encoding="utf-8-sig", interpolate=False))
    return {name: value for name, value in values.items() if value}


def _withhold(untrusted: Sequence[str], in_the_folder: list[Layer], the_users: list[Layer]) -> dict[str, str]:
    """Take those settings out of the folder's layers, but for a check that the user asks for by name."""
    names = [name for layer in the_users for name in layer.values.get("verify.checks") or ()]
    asked_for = tuple(f"checks.{name}." for name in names)
    prefixes = tuple(f"{key}." for key in untrusted)
    withheld = {}
    for layer in in_the_folder:
        commands = [key for key in layer.values if f"{key}.".startswith(prefixes)]
        for key in [key for key in commands if not f"{key}.".startswith(asked_for)]:
            del layer.values[key]
            if not any(key in other.values for other in the_users):
                log.warning("%s in %s is not used here, since it would run a command", key, layer.name)
                withheld[key] = layer.name
    return withheld


def _given_for_other_servers(lower: Mapping[str, Any], higher: Mapping[str, Any]) -> set[str]:
    """The keys that must not follow a URL which a higher source has changed."""
    moved = [key for key, url in lower.items() if key.endswith("base_url") and higher.get(key, url) != url]
    owners = {key.removesuffix("base_url") for key in moved}
    if "" in owners:  # So has whatever has no URL of its own.
        sections = {"verifier.", *(f"routes.{name}." for name in nested(lower).get("routes") or ())}
        owners |= {section for section in sections if f"{section}base_url" not in lower}
    prefixes = tuple(f"{owner}{name}." for owner in owners for name in _FOR_ONE_SERVER)
    return {key for key in lower if f"{key}.".startswith(prefixes)}


def _given_for_other_models(lower: Mapping[str, Any], higher: Mapping[str, Any]) -> set[str]:
    """The prices that must not follow a model which a higher source has changed."""
    changed = [
        key for key, model in lower.items() if _path(key)[-1] == "model" and higher.get(key, model) != model
    ]
    prefixes = tuple(f"{key.removesuffix('model')}prices." for key in changed)
    return {key for key in lower if key.startswith(prefixes)}


def _read(path: Path, parse: Any) -> dict[str, Any]:
    try:
        if not path.is_file():
            return {}
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is over {MAX_FILE_BYTES} bytes")
        return dict(parse(path))
    except (OSError, ValueError) as error:
        raise TurnwardError("bad_setting", f"Cannot read {path}: {error}") from None


def _no_settings_among(variables: Iterable[str]) -> list[str]:
    ours = [name for name in variables if _is_ours(name) and name not in OF_AN_ATTEMPT]
    return [name for name in ours if not key_of_variable(name)]


def _is_ours(variable: str) -> bool:
    return variable.upper().startswith("TURNWARD_")


def _ours(variables: Mapping[str, str | None]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, text in variables.items():
        if _is_ours(name) and (key := key_of_variable(name)) and text and text.strip():
            values |= flatten(nested({key: from_text(key, text.strip())}))
    return values


def _fallbacks(variables: Mapping[str, str], given: set[str]) -> Iterator[Layer]:
    """Other tools' variables. A URL and its key are taken together or not at all."""

    def layer(name: str, names: Mapping[str, str], **fixed: str) -> Layer:
        found = {key: from_text(key, variables[v]) for key, v in names.items() if v in variables}
        return Layer(name, fixed | found)

    if "base_url" not in given:
        if "OPENAI_BASE_URL" in variables:
            yield layer("OPENAI_*", {"base_url": "OPENAI_BASE_URL", "api_key": "OPENAI_API_KEY"})
        elif "DEEPSEEK_API_KEY" in variables:
            names = {"api_key": "DEEPSEEK_API_KEY"}
            yield layer(
                "DEEPSEEK_API_KEY", names, base_url="https://api.deepseek.com", model="deepseek-flash"
            )
    if "verifier.base_url" not in given:
        names = {f"verifier.{key}": f"RESEARCH_VERIFIER_{key.upper()}" for key in ("base_url", "model")}
        yield layer("RESEARCH_VERIFIER_*", names)
    if seconds := variables.get("RESEARCH_VERIFIER_HTTP_TIMEOUT"):
        try:
            yield Layer("RESEARCH_VERIFIER_*", {"verifier.timeout_ms": round(float(seconds) * 1000)})
        except (ValueError, OverflowError):
            raise TurnwardError("bad_setting", "RESEARCH_VERIFIER_HTTP_TIMEOUT is not in seconds.") from None
