"""Whose a session is. Inside the runtime a session's name begins with its tenant's, so two never meet."""

from typing import Annotated

from msgspec import Meta, Struct

from turnward.protocol.errors import TurnwardError
from turnward.protocol.settings import Quota

MAX_TTL_SECONDS = 30 * 86_400
_BETWEEN = "\x1f"
TenantName = Annotated[str, Meta(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f]+\Z")]


def qualified(tenant: str | None, session: str) -> str:
    return f"{tenant}{_BETWEEN}{session}" if tenant else session


def tenant_of(session: str) -> str | None:
    tenant, between, _ = session.partition(_BETWEEN)
    return tenant if between else None


def bare(session: str) -> str:
    """As its owner calls it."""
    return session.split(_BETWEEN, 1)[-1]


class Grant(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a caller may do. With no tenant, anything."""

    tenant: str | None = None
    session: str | None = None
    routes: tuple[str, ...] | None = None
    quota: Quota | None = None
    issued: float = 0
    expires: float = 0

    def session_of(self, named: str | None, default: str = "") -> str:
        """The qualified name."""
        if self.session and named not in (None, self.session):
            raise TurnwardError("forbidden", "This token is bound to another session.")
        return qualified(self.tenant, self.session or named or default)

    def covers(self, tenant: str | None, session: str) -> bool:
        return not self.tenant or (tenant == self.tenant and self.session in (None, session))


OPERATOR = Grant()
