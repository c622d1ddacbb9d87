"""Tenants' tokens. They are signed, so any node that has the master token can check one."""

import hashlib
import math
import time
from functools import cached_property
from typing import Annotated

import jwt
import msgspec
from msgspec import Meta, Struct

from turnward.protocol import codec
from turnward.protocol.codec import patched
from turnward.protocol.commands import Name
from turnward.protocol.settings import Patch, Quota
from turnward.protocol.tenancy import MAX_TTL_SECONDS, Grant, TenantName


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
