"""Keeps the working folder from choosing where a key from outside it goes.

A server that the folder names may get a key that is written in the folder, one that turnward was given for
that very route, and a vendor's key that the environment sends there anyway.
"""

import json
import re
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

from msgspec.structs import replace

from turnward.protocol.errors import TurnwardError
from turnward.protocol.settings import Route, Settings
from turnward.runtime.runs.audit import TO_TRUST, routes_of
from turnward.runtime.runs.destinations import url_set_for
from turnward.runtime.runs.ways import OWN_URLS
from turnward.runtime.settings.secrets import is_a_secret
from turnward.runtime.settings.sources import Loaded, dotenv_as_written, key_of_variable

_NO_KEY = {
    name: getattr(Route(), name) for name in ("api_key", "api_key_env", "client_credentials", "headers")
}


class SafeSettings(NamedTuple):
    """The settings without the keys that were withheld, and a warning for each."""

    settings: Settings
    warnings: list[str]


def without_foreign_keys(loaded: Loaded, environment: Mapping[str, str]) -> SafeSettings:
    """A route, which may never be used, only loses its key. The top-level server is refused."""
    settings = loaded.settings
    warnings = []
    for prefix, route in routes_of(settings).items():
        if not (fault := _fault_in(prefix, route, loaded, environment)):
            continue
        keyless = replace(route, **_NO_KEY)
        if not prefix or _fault_in(prefix, keyless, loaded, environment):
            raise TurnwardError("bad_setting", f"{fault} {TO_TRUST}")
        name = prefix.removesuffix(".")
        warnings.append(f"{fault} So {name} does not get that key in this run. {TO_TRUST}")
        if name == "verifier":
            settings = replace(settings, verifier=keyless)
        else:
            settings = replace(settings, routes=settings.routes | {name.removeprefix("routes."): keyless})
    return SafeSettings(settings, warnings)


def _fault_in(prefix: str, route: Route, loaded: Loaded, environment: Mapping[str, str]) -> str | None:
    url = route.base_url or loaded.settings.base_url
    if not url:
        return None
    host = urlsplit(url).netloc  # A key may have been put into the rest.
    named_by = f"{prefix}base_url" if route.base_url else "base_url"
    blamed = [key for key in (named_by, f"{prefix}client_credentials") if key in loaded.of_the_folder]
    if route.client_credentials and blamed:
        return f"{loaded.sources[blamed[0]]} would send the agent's own key to {host}."
    if named_by not in blamed:
        return None
    name = _variable_sent(url, route, _meant_for(url, prefix, environment), environment)
    return name and f"{loaded.sources[named_by]} would send the key in {name} to {host}."


def _meant_for(url: str, prefix: str, environment: Mapping[str, str]) -> set[str]:
    """The values that this server may get."""
    names = [name for name in environment if name.upper().startswith("TURNWARD_")]
    names = [name for name in names if key_of_variable(name) == f"{prefix}api_key"]
    for vendor, own in OWN_URLS.items():
        if _is_at(url, url_set_for(vendor, environment) or own):
            names.append(f"{vendor}_API_KEY")
    return {"", *dotenv_as_written().values(), *(environment.get(name, "").strip() for name in names)}


def _variable_sent(url: str, route: Route, allowed: set[str], environment: Mapping[str, str]) -> str | None:
    """The name of a variable whose value would go to this server, and may not."""
    credentials = " ".join([route.api_key or "", *route.headers.values()])
    everything = " ".join([credentials, url, route.model or "", json.dumps(route.params)])
    put_into_dotenv = re.findall(r"\$\{([^}:]+)", " ".join(dotenv_as_written().values()))
    for name, value in environment.items():
        value = value.strip()
        is_its_key = name in (route.api_key_env, *put_into_dotenv) and value in credentials
        if value not in allowed and (is_its_key or (is_a_secret(name, value) and value in everything)):
            return name
    return None


def _is_at(url: str, server: str) -> bool:
    root = server.strip().rstrip("/").removesuffix("/v1")
    return f"{url.rstrip('/')}/".startswith(f"{root}/") and ".." not in url
