"""The proxy and the certificates that the environment names."""

import ipaddress
import os
import re
import ssl
from contextlib import suppress
from urllib.request import getproxies_environment

import httpx

from turnward.protocol.errors import TurnwardError

PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
CERTIFICATE_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR")


def certificates() -> ssl.SSLContext:
    try:
        return httpx.create_ssl_context()
    except OSError as error:
        named = next((name for name in CERTIFICATE_VARIABLES if os.environ.get(name)), "certifi")
        raise TurnwardError("bad_setting", f"The certificates of {named} cannot be loaded: {error}") from None


class Proxies:
    """The proxies that the environment names.

    httpx's own reading of NO_PROXY ignores an IPv4 range, and fails on an IPv6 one.
    """

    def __init__(self) -> None:
        self._proxies = getproxies_environment()
        self._exempt = [
            "localhost",
            "127.0.0.0/8",
            "::1",
            *re.split(r"[,\s]+", self._proxies.get("no", "").lower()),
        ]

    def for_url(self, url: httpx.URL) -> str | None:
        proxy = self._proxies.get(url.scheme) or self._proxies.get("all")
        if not proxy or any(_covers(entry, url) for entry in self._exempt if entry):
            return None
        return proxy if "://" in proxy else f"http://{proxy}"


def _covers(entry: str, url: httpx.URL) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(url.host) in ipaddress.ip_network(entry.strip("[]"), strict=False)
    domain = entry.lstrip("*.")
    return entry == "*" or domain in (url.host, url.netloc.decode()) or url.host.endswith(f".{domain}")
