"""Who gets in."""

import hashlib
import hmac
import ipaddress
from importlib.resources import files
from urllib.parse import unquote, urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import cookie_parser

from turnward.protocol.errors import TurnwardError
from turnward.protocol.settings import Settings
from turnward.runtime.doors.gateway.http import Refusal

COOKIE = "turnward"
TOKEN_SUBPROTOCOL = "turnward.token."


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class Access:
    def __init__(self, settings: Settings, host: str) -> None:
        self._token = settings.token
        self._hosts = {name.lower() for name in settings.allowed_hosts}
        self._origins = {origin.lower().rstrip("/") for origin in settings.allowed_origins}
        self._loopback = is_loopback(host)
        if not self._loopback and not self._token:
            raise TurnwardError("no_token", f"To listen on {host}, beyond loopback, set TURNWARD_TOKEN.")

    @property
    def cookie(self) -> str:
        """Derived from the token, so that it holds on every node and the browser never stores the token."""
        return hmac.new((self._token or "").encode(), b"browser login", "sha256").hexdigest()

    def accepts(self, token: str) -> bool:
        return not self._token or _same(token, self._token)

    def check(self, method: str, path: str, headers: MutableHeaders) -> None:
        """It takes our token out of the headers, so that no route can send it on."""
        if path == "/api/health" and "upgrade" not in headers:
            return
        self._check_place(headers.get("host", "").lower(), headers.get("origin"))
        if (method, path) != ("POST", "/login") and not self._has_token(
            headers
        ):  # That route checks it itself.
            raise self.refusal(page=path == "/")
        for name in ("authorization", "x-api-key"):
            if self._token and self._token in headers.get(name, ""):
                del headers[name]

    def refusal(self, *, page: bool) -> Refusal:
        form = files("turnward.runtime.doors.gateway").joinpath("login.html").read_bytes() if page else None
        return Refusal("unauthorized", "Send the gateway's token as `Authorization: Bearer ...`.", page=form)

    def _check_place(self, host: str, origin: str | None) -> None:
        """Host stops a foreign name that resolves to loopback. Origin stops a foreign page."""
        try:
            name, source = urlsplit(f"//{host}").hostname, urlsplit((origin or "").lower())
        except ValueError:
            raise Refusal("bad_request", "The Host or Origin header is malformed.") from None
        if (self._loopback or self._hosts) and not is_loopback(name) and not {name, host} & self._hosts:
            raise Refusal("foreign_host", "This Host is not in the setting allowed_hosts.")
        if origin is not None and source.netloc != host and origin.lower() not in self._origins:
            raise Refusal("foreign_origin", "This Origin is not in the setting allowed_origins.")

    def _has_token(self, headers: Headers) -> bool:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offers = [offer.strip() for offer in headers.get("sec-websocket-protocol", "").split(",")]
        offered = next(
            (o.removeprefix(TOKEN_SUBPROTOCOL) for o in offers if o.startswith(TOKEN_SUBPROTOCOL)), ""
        )
        return (
            self.accepts(bearer.strip() if scheme.lower() == "bearer" else "")
            or any(self.accepts(headers.get(name, "")) for name in ("x-api-key", "x-turnward-token"))
            or self.accepts(offered)
            or self.accepts(unquote(offered))  # A browser refuses `/` and `=` in a subprotocol.
            or _same(cookie_parser(headers.get("cookie", "")).get(COOKIE, ""), self.cookie)
        )


def _same(given: str, secret: str) -> bool:
    """In constant time, the length included."""
    return hmac.compare_digest(
        *(hashlib.sha256(s.encode(errors="replace")).digest() for s in (given, secret))
    )
