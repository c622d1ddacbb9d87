"""A browser's login: a cookie that is signed with the master token, and that logging out revokes."""

import hmac
import secrets
import time
from typing import NamedTuple

from turnward.protocol.tenancy import MAX_TTL_SECONDS
from turnward.runtime.cluster.stops import Revocations


class _Login(NamedTuple):
    id: str
    issued: float


class Logins:
    """A cookie holds on every node that has the token, and reveals nothing of it."""

    def __init__(self, token: str, revocations: Revocations) -> None:
        self._key = token.encode()
        self._revocations = revocations

    def new_cookie(self) -> str:
        login = f"{secrets.token_hex(16)}.{time.time_ns()}"
        return f"{login}.{self._signature(login)}"

    def accepts(self, cookie: str) -> bool:
        login = self._read(cookie)
        return bool(login and self._revocations.is_logged_in(login.id, login.issued))

    async def log_out(self, cookie: str) -> bool:
        """False if it is no cookie of ours."""
        if login := self._read(cookie):
            await self._revocations.log_out(login.id)
        return bool(login)

    def _read(self, cookie: str) -> _Login | None:
        """None if we did not sign it, or if it is older than any revocation that is still kept."""
        signed, _, signature = cookie.rpartition(".")
        if not (cookie.isascii() and hmac.compare_digest(signature, self._signature(signed))):
            return None
        id, _, nanoseconds = signed.partition(".")
        login = _Login(id, int(nanoseconds) / 1e9)
        return login if time.time() < login.issued + MAX_TTL_SECONDS else None

    def _signature(self, login: str) -> str:
        return hmac.new(self._key, f"browser login {login}".encode(), "sha256").hexdigest()
