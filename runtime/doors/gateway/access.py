"""Who gets in: the operator by the master token, and a tenant by a token that was signed with it."""

import hashlib
import hmac
import ipaddress
import math
import time
from functools import cached_property
from importlib.resources import files
from typing import Annotated
from urllib.parse import unquote, urlsplit

import jwt
import msgspec
from msgspec import Meta, Struct
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import cookie_parser

from turnward.protocol import codec
from turnward.protocol.codec import patched
from turnward.protocol.commands import Name
from turnward.protocol.errors import TurnwardError
from turnward.protocol.settings import Patch, Quota, Settings
from turnward.protocol.tenancy import MAX_TTL_SECONDS, OPERATOR, Grant, TenantName
from turnward.runtime.cluster.stops import Revocations
from turnward.runtime.doors.gateway.http import Refusal


class TokenRequest(Struct, forbid_unknown_fields=True):
    """What the operator asks for a tenant's token to allow."""

    tenant: TenantName
    ttl_s: Annotated[float, Meta(gt=0, le=MAX_TTL_SECONDS)] = 900
    session: Name | None = None
    routes: Annotated[tuple[Name, ...], Meta(min_length=1, max_length=32)] | None = None
    checks: Annotated[tuple[Name, ...], Meta(max_length=32)] | None = None
    quota: Patch | None = None


class Tokens:
    """Signs and reads tenants' tokens. Any node that has the master token can check one."""

    def __init__(self, master: str, quota: Quota) -> None:
        self._master = master
        self._quota = quota

    @cached_property
    def _key(self) -> bytes:
        """The signing key. It is slow to derive, or a tenant could test guesses at the master token."""
        return hashlib.scrypt(self._master.encode(), salt=b"turnward tenant tokens", n=2**14, r=8, p=1)

    def mint(self, asked: TokenRequest) -> tuple[str, Grant]:
        grant = Grant(
            tenant=asked.tenant,
            session=asked.session,
            routes=asked.routes,
            checks=asked.checks or (),
            quota=patched(self._quota, asked.quota) if asked.quota else None,
            issued=time.time(),
            expires=time.time() + asked.ttl_s,
        )
        claims = {"sub": asked.tenant, "exp": math.ceil(grant.expires), "grant": msgspec.to_builtins(grant)}
        return jwt.encode(claims, self._key, "HS256"), grant

    def read(self, token: str) -> Grant | None:
        """The grant in a token, which may have expired. None if the token is not one of ours."""
        if token.count(".") != 2 or not token.isascii():
            return None
        try:
            claims = jwt.decode(token, self._key, ["HS256"], {"verify_exp": False, "require": ["grant"]})
        except jwt.InvalidTokenError:
            return None
        return codec.validated(claims["grant"], Grant)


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

    def __init__(self, settings: Settings, host: str, revocations: Revocations | None = None) -> None:
        """With no `revocations`, it lets no tenant in."""
        self._token = settings.token
        self._revocations = revocations
        self.tokens = Tokens(settings.token, settings.quota) if settings.token else None
        self._hosts = {name.lower() for name in settings.allowed_hosts}
        self._origins = {origin.lower().rstrip("/") for origin in settings.allowed_origins}
        self._loopback = is_loopback(host)
        if not self._loopback and not self._token:
            raise TurnwardError("no_token", f"To listen on {host}, beyond loopback, set TURNWARD_TOKEN.")

    @property
    def cookie(self) -> str:
        """The cookie of a login. It is derived from the token, so it holds on every node and reveals none."""
        return hmac.new((self._token or "").encode(), b"browser login", "sha256").hexdigest()

    def accepts(self, token: str) -> bool:
        return not self._token or _same(token, self._token)

    def check(self, method: str, path: str, headers: MutableHeaders) -> Grant:
        """The caller's grant, or a Refusal.

        It takes our tokens out of the headers, so that none is sent on.
        """
        if path in PUBLIC and "upgrade" not in headers:
            return NOBODY
        self._check_place(headers.get("host", "").lower(), headers.get("origin"))
        if method == "POST" and path in ("/login", "/logout"):
            return NOBODY
        offered = _offered(headers)
        tenants = {token: grant for token in offered if self.tokens and (grant := self.tokens.read(token))}
        for name in ("authorization", "x-api-key"):
            if any(token in headers.get(name, "") for token in filter(None, [self._token, *tenants])):
                del headers[name]
        if tenants:  # A tenant's token wins over the cookie of an operator's browser.
            grant = next(iter(tenants.values()))
            self._require_current(grant, only_stops=path == "/api/cancel")
            return grant
        cookie = cookie_parser(headers.get("cookie", "")).get(COOKIE, "")
        if not (any(map(self.accepts, offered)) or _same(cookie, self.cookie)):
            raise self.refusal(page=path == "/")
        return OPERATOR

    def _require_current(self, grant: Grant, *, only_stops: bool) -> None:
        """A stop is let through even while the store cannot be read."""
        if not self._revocations:
            raise self.refusal(page=False)
        try:
            if only_stops:
                self._revocations.require_unrevoked(grant)
                grant.require_unexpired()
            else:
                self._revocations.require_current(grant)
        except TurnwardError as error:
            raise Refusal(error.code, str(error)) from None

    def refusal(self, *, page: bool) -> Refusal:
        form = files("turnward.runtime.doors.gateway").joinpath("login.html").read_bytes() if page else None
        return Refusal("unauthorized", "Send the gateway's token as `Authorization: Bearer ...`.", page=form)

    def _check_place(self, host: str, origin: str | None) -> None:
        """Host stops a foreign name that resolves to loopback. Origin stops a foreign page."""
        try:
            name = urlsplit(f"//{host}").hostname
            source = urlsplit((origin or "").lower())
        except ValueError:
            raise Refusal("bad_request", "The Host or Origin header is malformed.") from None
        if (self._loopback or self._hosts) and not is_loopback(name) and not {name, host} & self._hosts:
            raise Refusal("foreign_host", "This Host is not in the setting allowed_hosts.")
        if origin is not None and source.netloc != host and origin.lower() not in self._origins:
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
