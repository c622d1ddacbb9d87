"""Codex takes its base URL from its settings and its arguments, and not from the environment."""

import json
import os
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

from turnward.protocol.variables import COPY_VARIABLE, REPOSITORY_VARIABLE
from turnward.runtime.runs.agents.base import Invocation, Redirected
from turnward.runtime.runs.ways import CannotGuard, Ways

_OVERRIDE = ("-c", "--config")
Config = dict[str, Any]
"""By dotted key."""


def redirect(invocation: Invocation, ways: Ways) -> Redirected:
    config = _config_of(invocation)
    key = _key_of_the_url(config, invocation)
    own = str(config.get(key) or "")
    if ways.is_ours(own):
        return Redirected(list(invocation.arguments))
    url = ways.through_us(own or ways.url_for_an_agent("OPENAI", invocation.environment))
    words = ["-c", f"{key}={json.dumps(url)}", "-c", "features.enable_request_compression=false"]
    words += _trust_in_a_copy(config, invocation)
    return Redirected(invocation.adding(words, after=_OVERRIDE), own or None)


def _trust_in_a_copy(config: Config, invocation: Invocation) -> list[str]:
    """Codex trusts a project by its path, and reads the project's own settings only if it does."""
    original = invocation.environment.get(REPOSITORY_VARIABLE)
    copy = invocation.environment.get(COPY_VARIABLE)
    if not (original and copy):
        return []
    subfolder = os.path.relpath(invocation.working_folder, copy)
    names = [os.path.normpath(f"{original}/{subfolder}"), original, _main_work_tree(original)]
    levels = (config.get(f"projects.{name}.trust_level") for name in names)
    if next(filter(None, levels), None) != "trusted":
        return []
    return ["-c", f'projects={{{json.dumps(copy, ensure_ascii=False)}={{trust_level="trusted"}}}}']


def _main_work_tree(root: str) -> str:
    """A linked one has the trust of the repository that it belongs to."""
    with suppress(OSError, UnicodeError):
        return Path(root, ".git").read_text().removeprefix("gitdir: ").partition("/.git/worktrees/")[0]
    return root


def _key_of_the_url(config: Config, invocation: Invocation) -> str:
    if "--oss" in invocation.options:
        raise CannotGuard("with --oss it chooses its own server. Give it a provider with a `base_url`")
    provider = str(config.get("model_provider", "openai"))
    if provider == "openai":
        return "openai_base_url"
    if "." in provider:
        raise CannotGuard(f"the name of its provider {provider} has a dot, so its URL cannot be replaced")
    if not any(key.startswith(f"model_providers.{provider}.") for key in config):
        raise CannotGuard(f"its provider {provider} is not in its settings. Give it one with a `base_url`")
    return f"model_providers.{provider}.base_url"


def _config_of(invocation: Invocation) -> Config:
    home = invocation.folder("CODEX_HOME", ".codex")
    config = _read(Path("/etc/codex/config.toml"))
    if "--ignore-user-config" not in invocation.options:
        config |= _read(home / "config.toml")
    overrides: Config = {}
    for pair in invocation.values_of(*_OVERRIDE).values():
        key, _, text = pair.partition("=")
        overrides |= _flat({key.strip(): _value_of(text.strip())})
    if profile := invocation.last_value_of("-p", "--profile") or (config | overrides).get("profile"):
        table = f"profiles.{profile}."  # Older versions keep it there.
        config |= {key.removeprefix(table): value for key, value in config.items() if key.startswith(table)}
        config |= _read(home / f"{profile}.config.toml")
    return config | overrides


def _read(path: Path) -> Config:
    try:
        return _flat(tomllib.loads(path.read_text("utf-8-sig"))) if path.is_file() else {}
    except (OSError, ValueError) as error:  # To guess could send its key to the wrong server.
        raise CannotGuard(f"{path} cannot be read ({error})") from None


def _value_of(text: str) -> Any:
    with suppress(tomllib.TOMLDecodeError):
        return tomllib.loads(f"value = {text}")["value"]
    return text.strip("\"'")


def _flat(table: dict[str, Any], prefix: str = "") -> Config:
    flat: Config = {}
    for key, value in table.items():
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
