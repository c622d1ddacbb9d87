"""Who gets in: the operator by the master token, and a tenant by a token that was signed with it."""

import hashlib
import hmac
import ipaddress
import logging
from importlib.resources import files
from urllib.parse import unquote, urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import cookie_parser

from turnward.protocol.errors import TurnwardError
from turnward.protocol.settings import Settings
from turnward.protocol.tenancy import OPERATOR, Grant
from turnward.runtime.core.tenants import Tenants
from turnward.runtime.core.tokens import Tokens
from turnward.runtime.doors.gateway.http import Refusal
from turnward.runtime.doors.gateway.logins import Logins

log = logging.getLogger("turnward")

MAX_WARNED_OF = 32
COOKIE = "turnward"
TOKEN_SUBPROTOCOL = "turnward.token."
PUBLIC = ("/api/health", "/turnward.js", "/turnward.d.ts")
NOBODY = Grant(tenant="\0")
"""No tenant can have this name."""


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class Access:
    """Decides who gets in, from the headers of each request."""

    def __init__(self, settings: Settings, host: str, tenants: Tenants | None = None) -> None:
        """With no `tenants`, it lets no tenant in, and no browser's login."""
        self._token = settings.token
        self._revocations = tenants.revocations if tenants else None
        self._tokens = tenants.tokens if tenants else Tokens(settings)
        self.logins = Logins(self._token or "", tenants.revocations) if tenants else None
        self._hosts = {name.lower() for name in settings.allowed_hosts}
        self.origins = {origin.lower().rstrip("/") for origin in settings.allowed_origins}
        self._warned_of: set[str] = set()
        self._loopback = is_loopback(host)
        if not self._loopback and not self._token:
            raise TurnwardError("no_token", f"To listen on {host}, beyond loopback, set TURNWARD_TOKEN.")

    def accepts(self, token: str) -> bool:
        return not self._token or _same(token, self._token)

    def check(self, method: str, path: str, headers: MutableHeaders) -> Grant:
        """The caller's grant, or a Refusal.

        It takes our tokens out of the headers, so that none is sent on.
        """
        if path in PUBLIC and "upgrade" not in headers:
            return NOBODY
        self._check_place(headers.get("host", "").lower(), headers.get("origin"))
        if self._is_a_preflight(method, headers):
            return NOBODY
        if method == "POST" and path in ("/login", "/logout"):
            return NOBODY
        offered = _offered(headers)
        tenants = {token: grant for token in offered if (grant := self._tokens.read(token))}
        for name in ("authorization", "x-api-key"):
            if any(token in headers.get(name, "") for token in filter(None, [self._token, *tenants])):
                del headers[name]
        if tenants:  # A tenant's token wins over the cookie of an operator's browser.
            grant = next(iter(tenants.values()))
            self._require_allowed(grant, method, path)
            return grant
        cookie = cookie_parser(headers.get("cookie", "")).get(COOKIE, "")
        if not (any(map(self.accepts, offered)) or (self.logins and self.logins.accepts(cookie))):
            raise self.refusal(page=path == "/")
        return OPERATOR

    def _is_a_preflight(self, method: str, headers: Headers) -> bool:
        """A browser sends it with no token. The middleware for CORS answers it, and no route sees it."""
        asks = method == "OPTIONS" and "access-control-request-method" in headers and "upgrade" not in headers
        return asks and headers.get("origin") in self.origins

    def _require_allowed(self, grant: Grant, method: str, path: str) -> None:
        """A stop is let through even while the store cannot be read."""
        if not self._revocations:
            raise self.refusal(page=False)
        try:
            if path == "/api/cancel":
                self._revocations.require_unrevoked(grant)
                grant.require_unexpired()
            else:
                self._revocations.require_current(grant)
            grant.require_http_route(method, path)
        except TurnwardError as error:
            raise Refusal(error.code, str(error)) from None

    def refusal(self, *, page: bool) -> Refusal:
        form = files("turnward.runtime.doors.gateway").joinpath("login.html").read_bytes() if page else None
        return Refusal("unauthorized", "Send the gateway's token as `Authorization: Bearer ...`.", page=form)

    def _warn_of(self, origin: str) -> None:
        """A browser hides the refusal from its page. Anyone can cause this, so only a few are logged."""
        if origin not in self._warned_of and len(self._warned_of) < MAX_WARNED_OF:
            self._warned_of.add(origin)
            log.warning("a page was refused, since it is not in allowed_origins", extra={"origin": origin})

    def _check_place(self, host: str, origin: str | None) -> None:
        """Host stops a foreign name that resolves to loopback. Origin stops a foreign page."""
        try:
            name = urlsplit(f"//{host}").hostname
            source = urlsplit((origin or "").lower())
        except ValueError:
            raise Refusal("bad_request", "The Host or Origin header is malformed.") from None
        if (self._loopback or self._hosts) and not is_loopback(name) and not {name, host} & self._hosts:
            raise Refusal("foreign_host", "This Host is not in the setting allowed_hosts.")
        if origin is not None and source.netloc != host and origin.lower() not in self.origins:
            self._warn_of(origin[:200])
            raise Refusal("foreign_origin", "This Origin is not in the setting allowed_origins.")


def _offered(headers: Headers) -> list[str]:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    offers = (offer.strip() for offer in headers.get("sec-websocket-protocol", "").split(","))
    offer = next((o.removeprefix(TOKEN_SUBPROTOCOL) for o in offers if o.startswith(TOKEN_SUBPROTOCOL)), "")
    return [
        headers.get("x-turnward-token", ""),
        bearer.strip() if scheme.lower() == "bearer" else "",
        headers.get("x-api-key", ""),
        offer,
        unquote(offer),  # A browser refuses `/` and `=` in a subprotocol.
    ]


def _same(given: str, secret: str) -> bool:
    """Compare in constant time, the length included."""

    def digest(text: str) -> bytes:
        return hashlib.sha256(text.encode(errors="replace")).digest()

    return hmac.compare_digest(digest(given), digest(secret))
