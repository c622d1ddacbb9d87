"""Claude Code takes its base URL from the environment, unless one of its settings files has one."""

import json
import sys
from pathlib import Path
from typing import Any

from turnward.runtime.runs.agents.base import Invocation, Redirected
from turnward.runtime.runs.ways import OWN_URLS, CannotGuard, Ways, name_of

_URL = "ANTHROPIC_BASE_URL"
_OTHER_CLOUDS = ("CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX", "CLAUDE_CODE_USE_FOUNDRY")
_MANAGED = "/Library/Application Support/ClaudeCode" if sys.platform == "darwin" else "/etc/claude-code"
Json = dict[str, Any]


def redirect(invocation: Invocation, ways: Ways) -> Redirected:
    given = _given(invocation.last_value_of("--settings"), invocation.working_folder)
    managed = _variables_in(_read(Path(_MANAGED, "managed-settings.json")))
    variables = dict(invocation.environment)
    for settings in [*map(_read, _files(invocation)), given]:
        variables |= _variables_in(settings)
    for name in _OTHER_CLOUDS:
        if (variables | managed).get(name, "").lower() in ("1", "true", "yes", "on"):
            raise CannotGuard(f"with {name} it asks another cloud, in a way that turnward does not serve")
    if _URL in managed:
        raise CannotGuard("its managed settings have a base URL, which nothing can replace")
    url = ways.url_for_an_agent("ANTHROPIC", variables)
    if ways.is_ours(url):
        return Redirected(list(invocation.arguments))
    # Only the last --settings counts. It is a file, since the user's own may hold a key.
    text = json.dumps(given | {"env": _variables_in(given) | {_URL: ways.through_us(url)}})
    path = ways.folder / f"settings-{name_of(text)}.json"
    if not path.exists():
        path.write_text(text)
    arguments = invocation.adding(["--settings", str(path)], after=["--settings"])
    return Redirected(arguments, None if url == OWN_URLS["ANTHROPIC"] else url)


def variables_of_the_project(folder: Path) -> dict[str, str]:
    """Raises CannotGuard if its settings cannot be read."""
    shared = _variables_in(_read(folder / ".claude/settings.json"))
    return shared | _variables_in(_read(folder / ".claude/settings.local.json"))


def _files(invocation: Invocation) -> list[Path]:
    """Each wins over those before it."""
    here = invocation.working_folder.absolute()
    top = next((folder for folder in [here, *here.parents] if (folder / ".git").exists()), here)
    by_source = {
        "user": [invocation.folder("CLAUDE_CONFIG_DIR", ".claude") / "settings.json"],
        "project": [here / ".claude/settings.json"],
        "local": [here / ".claude/settings.local.json", top / ".claude/settings.local.json"],
    }
    chosen = invocation.last_value_of("--setting-sources")
    sources = by_source if chosen is None else [source.strip() for source in chosen.split(",")]
    files = [file for source, files in by_source.items() if source in sources for file in files]
    return [invocation.folder("CLAUDE_CONFIG_DIR", "") / ".claude.json", *files]


def _given(value: str | None, folder: Path) -> Json:
    if value and value.lstrip().startswith("{"):
        return _parsed(value, "its --settings")
    if value and not (folder / value).is_file():
        raise CannotGuard(f"its --settings {value} is no file")
    return _read(folder / value) if value else {}


def _read(path: Path) -> Json:
    try:
        return _parsed(path.read_text("utf-8-sig"), str(path)) if path.is_file() else {}
    except (OSError, UnicodeError) as error:
        raise CannotGuard(f"{path} cannot be read ({error})") from None


def _parsed(text: str, where: str) -> Json:
    try:
        settings = json.loads(text)
    except ValueError as error:
        if _URL not in text:
            return {}
        raise CannotGuard(f"{where} cannot be read ({error})") from None
    return settings if isinstance(settings, dict) else {}


def _variables_in(settings: Json) -> dict[str, str]:
    variables = settings.get("env")
    return {name: str(value) for name, value in variables.items()} if isinstance(variables, dict) else {}
