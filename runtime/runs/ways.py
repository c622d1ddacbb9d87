"""The ways through a run's proxy. Each base URL that the command gets leads on to where it led before.

A way is a file that holds a URL, so that a shim can add one from its own process. This module is the shims'
too, and imports only the standard library.
"""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

OWN_URLS = {
    "OPENAI": "https://api.openai.com/v1",
    "ANTHROPIC": "https://api.anthropic.com",
    "DEEPSEEK": "https://api.deepseek.com",
}
_USABLE = re.compile(r"https?://[^\s/@]+(?:[/?]\S*)?")


class CannotGuard(Exception):
    """An agent's requests cannot be brought through us. The message says why."""


class Ways(NamedTuple):
    """Makes the base URLs of one run."""

    root: str
    """The proxy's URL, with its secret."""
    folder: Path
    """It is the run's own, and goes when the run does."""
    to_our_server: bool
    """The settings name a server, and every way leads there."""

    def is_ours(self, url: str) -> bool:
        return url.startswith(self.root)

    def through_us(self, url: str) -> str:
        """The URL to use in its place. It ends in /v1 only if that does, since some clients go by it."""
        url = url.strip().rstrip("/")
        version = "/v1" if url.endswith("/v1") else ""
        if self.is_ours(url):
            return url
        if self.to_our_server:
            return self.root + version
        if not _USABLE.fullmatch(url):
            raise CannotGuard("its base URL must start with http:// or https://, and hold no credentials")
        way = self._file(name_of(url))
        if not way.exists():
            way.write_text(url)
        return f"{self.root}/{name_of(url)}{version}"

    def onward(self, name: str) -> str | None:
        """Where a way leads."""
        try:
            return self._file(name).read_text() if name.isalnum() else None
        except OSError:
            return None

    def note_a_guess(self, variable: str, value: str) -> None:
        """We gave the variable this value only because an older one is set, which some programs read."""
        (self.folder / f"guess-{variable}").write_text(value)

    def url_for_an_agent(self, vendor: str, environment: Mapping[str, str]) -> str:
        """The base URL of an agent that reads only the usual variable."""
        variable = f"{vendor}_BASE_URL"
        url = environment.get(variable, "")
        guess = self.folder / f"guess-{variable}"
        is_a_guess = guess.exists() and guess.read_text() == url
        return url if url and not is_a_guess else OWN_URLS[vendor]

    def _file(self, name: str) -> Path:
        return self.folder / f"way-{name}"


def name_of(url: str) -> str:
    return hashlib.sha256(url.encode(errors="replace")).hexdigest()[:12]


def shown(url: str) -> str:
    """Without its query, where some servers take a key."""
    return url.strip().partition("?")[0]
