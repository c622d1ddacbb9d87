"""Gathers settings from arguments, the environment, `.env` and `turnward.toml`."""

import logging
import os
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import dotenv
import msgspec

from turnward.protocol.choices import as_meant
from turnward.protocol.codec import merged, validated
from turnward.protocol.errors import TurnwardError
from turnward.protocol.settings import SECRETS, Patch, Settings

log = logging.getLogger("turnward")

MAX_FILE_BYTES = 2**20
_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}


class Layer(NamedTuple):
    name: str
    values: dict[str, Any]
    """By dotted key."""


class Loaded(NamedTuple):
    settings: Settings
    sources: dict[str, str]
    """For each key that is not at its default, the layer it came from."""


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and not prefix:
            flat |= flatten(value, f"{key}.")
        else:
            flat[prefix + key] = value
    return flat


def nested(flat: Mapping[str, Any]) -> Patch:
    values: Patch = {}
    for dotted, value in flat.items():
        section, dot, key = dotted.partition(".")
        values = merged(values, {section: {key: value} if dot else value})
    return values


def shown(settings: Settings) -> Patch:
    """The settings without their secrets. A URL loses its query, where some servers take a key."""
    flat = flatten(msgspec.to_builtins(settings))
    urls = {key: value.partition("?")[0] for key, value in flat.items() if key.endswith("base_url") and value}
    return nested({key: value for key, value in (flat | urls).items() if not _is_secret(key)})


def _is_secret(key: str) -> bool:
    return key.rpartition(".")[2] in SECRETS


def from_text(key: str, text: str) -> Any:
    """A value as typed in a variable or a flag: JSON if it opens with a bracket, else a bare word."""
    kind: Any = Settings
    for part in key.split("."):
        fields = msgspec.structs.fields(kind) if hasattr(kind, "__struct_fields__") else ()
        kind = next((field.type for field in fields if field.name == part), None)
        if kind is None:
            raise TurnwardError("bad_setting", f"There is no setting `{key}`.")
    structured = text.startswith(("[", "{")) and not _is_secret(key)
    try:
        value = as_meant(msgspec.json.decode(text) if structured else text, kind, key)
        return msgspec.convert(
            _SWITCHES.get(text.lower(), value) if kind is bool else value, kind, strict=False
        )
    except (ValueError, msgspec.DecodeError) as error:
        hint = ""
        if "`array`" in str(error) or text.startswith("["):
            hint = """. Write a list as JSON, such as '["one", "two"]'"""
        raise TurnwardError("bad_setting", f"Bad value for `{key}`: {error}{hint}") from None


def load(arguments: Patch, *, file: Path | None = None, defaults: Layer | None = None) -> Loaded:
    """`defaults` give way to anything that the user has set."""
    dotenv_values = _read(Path(".env"), lambda path: dotenv.dotenv_values(path, encoding="utf-8-sig"))
    if file and not file.is_file():
        raise TurnwardError("bad_setting", f"There is no settings file {file}.")
    home = {"home": os.fspath(arguments["home"])} if isinstance(arguments.get("home"), os.PathLike) else {}
    toml = file or Path("turnward.toml")
    layers = [
        Layer(str(toml), flatten(_read(toml, lambda path: tomllib.loads(path.read_text("utf-8-sig"))))),
        Layer(".env", _ours(dotenv_values, strict=True)),
        # Not strict: Kubernetes, for one, sets TURNWARD_PORT for a service of that name.
        Layer("environment", _ours(os.environ, strict=False)),
        Layer("arguments", flatten(validated(arguments | home, dict[str, Any], "bad_setting"))),
    ]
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
        for prefix in ("", "verifier."):
            url = f"{prefix}base_url"
            if url in flat and layer.values.get(url, flat[url]) != flat[url]:
                # They were given for the other server, as were the verifier's if it has no URL of its own.
                for owner in {prefix, prefix if "verifier.base_url" in flat else "verifier."}:
                    for key in (f"{owner}api_key", f"{owner}dialect"):
                        flat.pop(key, None)
                        sources.pop(key, None)
        flat |= layer.values
        sources |= dict.fromkeys(layer.values, layer.name)
    return Loaded(validated(nested(flat), Settings, "bad_setting"), sources)


def _read(path: Path, parse: Any) -> dict[str, Any]:
    try:
        if not path.is_file():
            return {}
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is over {MAX_FILE_BYTES} bytes")
        return dict(parse(path))
    except (OSError, ValueError) as error:
        raise TurnwardError("bad_setting", f"Cannot read {path}: {error}") from None


def _ours(variables: Mapping[str, str | None], *, strict: bool) -> dict[str, Any]:
    keys = {f"TURNWARD_{k.upper().replace('.', '_')}": k for k in flatten(msgspec.to_builtins(Settings()))}
    values = {}
    for name, text in variables.items():
        if name.upper() in keys:
            if text and text.strip():
                values[keys[name.upper()]] = from_text(keys[name.upper()], text.strip())
        elif name.upper().startswith("TURNWARD_"):
            if strict:
                raise TurnwardError("bad_setting", f"There is no setting {name} (in .env).")
            log.warning("%s is not a setting of turnward, and is ignored", name)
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
