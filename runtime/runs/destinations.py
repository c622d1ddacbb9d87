"""Points a command at a run's proxy, so that each key still goes only to the server that it was meant for."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from turnward.protocol.errors import TurnwardError
from turnward.runtime.runs.agents import AGENTS, Sighting
from turnward.runtime.runs.agents.base import Invocation
from turnward.runtime.runs.agents.shims import bypass, note_a_bypass, path_with_shims
from turnward.runtime.runs.ways import OWN_URLS, CannotGuard, Ways, name_of, shown

_USUAL = "{}_BASE_URL"
_OLDER = "{}_API_BASE"
"""LiteLLM, aider and LangChain read this one."""
_BY_THE_OLDER = "Requests for {} go to {}, as {} says. Those of Claude Code and Codex do not."


def url_set_for(vendor: str, variables: Mapping[str, str]) -> str | None:
    given = (variables.get(form.format(vendor), "").strip() for form in (_USUAL, _OLDER))
    return next(filter(None, given), None)


class _InDotenv(NamedTuple):
    """A base URL that is only in `.env`, which the command may or may not read."""

    vendor: str
    url: str
    key: str | None


@dataclass
class Launch:
    """A command as it is started, and what the user should know of where its requests go."""

    command: list[str]
    environment: dict[str, str]
    folder: Path
    remarks: list[str] = field(default_factory=list)


class Destinations:
    """Where each of a run's ways leads."""

    def __init__(self, ways: Ways, *, must_guard: bool) -> None:
        """With `must_guard`, an agent that is known to get past us is refused."""
        self._ways = ways
        self._must_guard = must_guard
        self._known: dict[str, str] = {}
        self._in_dotenv: dict[str, _InDotenv] = {}

    def launch(
        self,
        command: Sequence[str],
        agent: Sighting | None,
        environment: Mapping[str, str],
        dotenv: Mapping[str, str],
        folder: Path = Path(),
    ) -> Launch:
        launch = Launch(list(command), dict(environment) | _without_a_proxy_for_loopback(environment), folder)
        for vendor in OWN_URLS:
            self._point(vendor, launch)
            if not (agent or self._ways.to_our_server or url_set_for(vendor, environment)):
                self._allow_for(dotenv, vendor, launch)
        if agent:
            self._redirect(agent, launch)
        launch.environment["PATH"] = path_with_shims(self._ways, environment, must_guard=self._must_guard)
        return launch

    def onward(self, way: str, key: str) -> str:
        """The base URL for a request that came by this way, with this key."""
        url = self._known.get(way) or self._ways.onward(way)
        if not url:
            raise TurnwardError("not_found", "There is no such route.")
        self._known[way] = url
        if not (other := self._in_dotenv.get(way)):
            return url
        if not other.key:
            raise TurnwardError("bad_setting", _unclear(other))
        return other.url if key == other.key else url

    def _point(self, vendor: str, launch: Launch) -> None:
        """Each of the vendor's variables leads on to its own URL. The usual one is always set."""
        variables = launch.environment
        usual = _USUAL.format(vendor)
        older = _OLDER.format(vendor)
        before = {name: url for name in (usual, older) if (url := variables.get(name, "").strip())}
        if self._ways.to_our_server:
            version = "" if vendor == "ANTHROPIC" else "/v1"
            variables |= dict.fromkeys([usual, *before], self._ways.root + version)
            variables.setdefault(f"{vendor}_API_KEY", "unused")
            return
        for name, url in (before or {usual: OWN_URLS[vendor]}).items():
            try:
                variables[name] = self._ways.through_us(url)
            except CannotGuard as error:
                raise TurnwardError("bad_setting", f"In {name}: {error}.") from None
        if list(before) == [older]:  # Programs that read both prefer the usual one.
            variables[usual] = variables[older]
            self._ways.note_a_guess(usual, variables[usual])
            launch.remarks.append(_BY_THE_OLDER.format(usual, shown(before[older]), older))

    def _allow_for(self, dotenv: Mapping[str, str], vendor: str, launch: Launch) -> None:
        """Our variable hides the one in `.env` from the command. The key then tells which server it meant."""
        if not (url := url_set_for(vendor, dotenv)):
            return
        key = dotenv.get(f"{vendor}_API_KEY", "").strip()
        is_plain = key and "${" not in key + url
        other = _InDotenv(vendor, url.rstrip("/"), key if is_plain else None)
        if other.url == OWN_URLS[vendor]:
            return
        self._in_dotenv[name_of(OWN_URLS[vendor])] = other
        remark = f"Requests with the {vendor}_API_KEY of .env go to {shown(url)}, as .env says."
        launch.remarks.append(remark if other.key else _unclear(other))

    def _redirect(self, agent: Sighting, launch: Launch) -> None:
        wrappers = launch.command[: agent.place + 1]
        assigned = dict(word.split("=", 1) for word in wrappers[1:] if re.match(r"\w+=", word))
        invocation = Invocation(
            launch.command[agent.place + 1 :], launch.environment | assigned, launch.folder
        )
        known = AGENTS[agent.name]
        try:
            arguments, url = known.redirect(invocation, self._ways)
        except CannotGuard as error:
            words = bypass(agent.name, error)
            if self._must_guard:
                raise TurnwardError("unsupported", f"{words} So the run's limit cannot be kept.") from None
            note_a_bypass(self._ways, words)
            launch.remarks.append(words)
            return
        launch.command = [*wrappers, *arguments]
        if url and not self._ways.to_our_server:
            launch.remarks.append(f"{known.title}'s requests go to {shown(url)}, as its own settings say.")


def _unclear(other: _InDotenv) -> str:
    usual = _USUAL.format(other.vendor)
    return (
        f"Requests for {usual} are refused: .env has a base URL but no key of its own, so turnward cannot "
        f"tell whether the command means {shown(other.url)} or {OWN_URLS[other.vendor]}. Export {usual}."
    )


def _without_a_proxy_for_loopback(environment: Mapping[str, str]) -> dict[str, str]:
    exempt = environment.get("no_proxy") or environment.get("NO_PROXY") or ""
    if exempt != "*":
        exempt = f"{exempt},127.0.0.1".lstrip(",")
    return {"no_proxy": exempt, "NO_PROXY": exempt}
