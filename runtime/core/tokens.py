"""Signs and reads tenants' tokens. Any node that has the master token can check one."""

import hashlib
import math
import time
from functools import cached_property

import msgspec

from turnward.protocol import codec
from turnward.protocol.errors import TurnwardError
from turnward.protocol.settings import Settings
from turnward.protocol.tenancy import Grant, TokenRequest
from turnward.runtime.settings.preset_faults import require_whole


class Tokens:
    """A token is a JWT that holds a `Grant`. With no master token, there are none."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    @cached_property
    def _key(self) -> bytes:
        """The signing key. It is slow to derive, or a tenant could test guesses at the master token."""
        if not (master := self._settings.token):
            raise TurnwardError(
                "bad_setting", "Tenants need a master token to sign with. Set TURNWARD_TOKEN."
            )
        return hashlib.scrypt(master.encode(), salt=b"turnward tenant tokens", n=2**14, r=8, p=1)

    def mint(self, asked: TokenRequest) -> tuple[str, Grant]:
        import jwt  # It is slow to import, and most commands need no token.

        if asked.preset:
            require_whole(asked.preset, self._settings)
        key = self._key
        grant = Grant(
            tenant=asked.tenant,
            session=asked.session,
            preset=asked.preset,
            routes=asked.routes,
            checks=asked.checks or (),
            issued=time.time(),
            expires=time.time() + asked.ttl_s,
        )
        if asked.quota:
            grant = grant.with_quota(asked.quota, self._settings)
        fields = msgspec.to_builtins(grant)
        if grant.quota:  # A node of an earlier release refuses a key that it does not know.
            fields["quota"] = {key: fields["quota"][key] for key in (*Grant().quota_keys, *grant.quota_keys)}
        # Such a node would overlook `preset`, so a bound token goes under a claim that it does not read.
        claim = "bound" if grant.preset else "grant"
        claims = {"sub": asked.tenant, "exp": math.ceil(grant.expires), claim: fields}
        return jwt.encode(claims, key, "HS256"), grant

    def read(self, token: str) -> Grant | None:
        """The grant in a token, which may have expired. None if the token is not one of ours."""
        if not self._settings.token or token.count(".") != 2 or not token.isascii():
            return None
        import jwt

        try:
            claims = jwt.decode(token, self._key, ["HS256"], {"verify_exp": False})
        except jwt.InvalidTokenError:
            return None
        fields = claims.get("bound") or claims.get("grant")
        return codec.validated(fields, Grant) if fields else None
