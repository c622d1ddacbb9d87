"""Whose a session is, and every rule of what a tenant may do. Doors and flows only ask a `Grant`."""

import math
import re
import time
from collections.abc import Iterable, Mapping
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import replace

from turnward.protocol import codec
from turnward.protocol.commands import Addressed, Name, Opening, Start, Step, TenantName, kind_of_command
from turnward.protocol.conversation import Original
from turnward.protocol.errors import TurnwardError
from turnward.protocol.formats.base import field_of
from turnward.protocol.message import Message
from turnward.protocol.options import options_in
from turnward.protocol.plain import PlainData
from turnward.protocol.settings import FormatName, Patch, Quota, Settings

MAX_TTL_SECONDS = 30 * 86_400
CHECK_VARIABLES = ("PATH", "HOME", "TMPDIR", "TZ", "LANG", "LC_ALL", "LC_CTYPE")
"""All that a check which runs for a tenant gets, unless the operator adds more."""

_BETWEEN = "\x1f"
_STORED_BY_THE_SERVER = ("previous_response_id", "conversation", "thread", "input")
"""`input` as it is usually spelt is read, and may hold anything but a reference."""
_OTHER_MODELS = ("model", "models", "fallbacks")
"""Fields with which a router such as OpenRouter or LiteLLM is told to use another model."""

_FIELDS_FOR_A_BOUND_TOKEN = ("type", "message", "turn", "session", "replaces", "detach")
"""All that a token which is bound to a preset may give to `start`."""
_USERS_PARTS = ("text", "image_url", "input_audio", "file")
_VISITORS_ROUTES = re.compile(r"GET /v1/turns|POST /api/cancel|GET /api/sessions/.+/messages", re.DOTALL)


class SessionKey(NamedTuple):
    """A session. Two tenants may use one name, and the operator's own sessions have no tenant."""

    tenant: str | None
    name: str

    @property
    def stored(self) -> str:
        """The one string that it is stored under. No name can pass for another tenant's."""
        if self.tenant or _BETWEEN in self.name:
            return f"{self.tenant or ''}{_BETWEEN}{self.name}"
        return self.name

    @staticmethod
    def prefix_of(tenant: str) -> str:
        """What all of a tenant's sessions, and no others, are stored under."""
        return f"{tenant}{_BETWEEN}"

    @classmethod
    def from_stored(cls, stored: str) -> "SessionKey":
        tenant, between, name = stored.partition(_BETWEEN)
        return cls(tenant or None, name) if between else cls(None, stored)


class TurnKey(NamedTuple):
    """A turn, by its name in its session."""

    session: SessionKey
    name: str


class _InputItem(Struct):
    type: str | None = None
    role: str | None = None
    id: str | None = None

    @property
    def is_a_reference(self) -> bool:
        return self.type == "item_reference" or bool(self.id and not self.type and not self.role)


class Grant(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a caller may do. With no tenant, anything. A tenant's token is one of these, signed."""

    tenant: str | None = None
    session: str | None = None
    routes: tuple[str, ...] | None = None
    checks: tuple[str, ...] = ()
    quota: Quota | None = None
    issued: float = 0
    expires: float = 0
    preset: str | None = None
    """The one assistant that it may talk to."""
    quota_keys: tuple[str, ...] = ("turns", "tokens", "cost", "period_s")
    """Those of `quota` that count. The others are as the node that is asked has them."""
    is_delegated: bool = False
    """The operator acts for the tenant, so there is no token to expire or to be revoked."""

    def session_of(self, named: str | None, default: str = "") -> SessionKey:
        """The session that this caller means. A token that is bound to one may name no other."""
        if self.session and named not in (None, self.session):
            raise TurnwardError("forbidden", "This token is bound to another session.")
        return SessionKey(self.tenant, self.session or named or default)

    def quota_under(self, settings: Settings) -> Quota:
        if not self.quota:
            return settings.quota
        return replace(settings.quota, **{key: getattr(self.quota, key) for key in self.quota_keys})

    def with_quota(self, keys: Patch, settings: Settings) -> "Grant":
        try:
            return replace(self, quota=codec.patched(settings.quota, keys), quota_keys=tuple(keys))
        except TurnwardError as error:
            raise TurnwardError(error.code, f"In the quota: {error}") from None

    def covers(self, tenant: str | None, session: str) -> bool:
        """Whether this caller may see what belongs to that session."""
        return not self.tenant or (tenant == self.tenant and self.session in (None, session))

    def acting_for(self, tenant: str | None) -> "Grant":
        """The grant with which this caller acts for a tenant. The operator may act for any."""
        if self.tenant and tenant not in (None, self.tenant):
            raise TurnwardError("forbidden", "This token is another tenant's.")
        if self.tenant or tenant is None:
            return self
        return Grant(tenant=tenant_named(tenant), issued=math.inf, expires=math.inf, is_delegated=True)

    def require_same_holder(self, renewed: "Grant") -> None:
        """A connection's turns stay with it when its token is renewed, so they must stay within reach."""
        if (renewed.tenant, renewed.session, renewed.preset) != (self.tenant, self.session, self.preset):
            message = "The new token is for another tenant, session or preset. Open a new connection for it."
            raise TurnwardError("forbidden", message)

    def require_command(self, command: Addressed) -> None:
        """Leave quotas to the operator, and hold a bound token to talking with its assistant."""
        if isinstance(command, Opening) and command.tenant_quota and not self.is_delegated:
            raise TurnwardError("forbidden", "`tenant_quota` needs a `tenant`, and the master token.")
        if not self.preset:
            return
        if isinstance(command, Start):
            defaults = options_in(Start)
            self.require_fields(name for name in defaults if getattr(command, name) != defaults[name].default)
            if isinstance(command.message, Message) and not _is_only_a_users(command.message):
                raise self._beyond_its_preset(f"send a `message` with more than {', '.join(_USERS_PARTS)}")
        elif isinstance(command, Opening | Step):
            raise self._beyond_its_preset(f"send `{kind_of_command(command)}`")

    def require_fields(self, of_a_start: Iterable[str]) -> None:
        for name in of_a_start:
            if self.preset and name not in _FIELDS_FOR_A_BOUND_TOKEN:
                raise self._beyond_its_preset(f"give `{name}`")

    def require_http_route(self, method: str, path: str) -> None:
        if self.preset and not _VISITORS_ROUTES.fullmatch(f"{method} {path}"):
            raise self._beyond_its_preset("use this route")

    def require_turn_of(self, starter: "Grant") -> None:
        """Its tenant may have other turns, which the operator started. Their calls are not its to answer."""
        if self.preset not in (None, starter.preset):
            raise self._beyond_its_preset("reach a turn that no such token started")

    def _beyond_its_preset(self, what: str) -> TurnwardError:
        return TurnwardError("forbidden", f"This token is bound to a preset, so it cannot {what}.")

    def require_operator(self) -> None:
        if self.tenant:
            raise TurnwardError("forbidden", "This route needs the master token, not a tenant's.")

    def require_unexpired(self) -> None:
        if self.tenant and time.time() >= self.expires:
            raise TurnwardError("unauthorized", "The token has expired.")

    def may_use(self, *names: str | None) -> bool:
        """Whether it may use the model that goes by any of these names."""
        return self.routes is None or any(name in self.routes for name in names)

    def require_route(self, *names: str | None) -> None:
        if not self.may_use(*names):
            raise TurnwardError("forbidden", f"This token may use only: {', '.join(self.routes or ())}.")

    def require_checks(self, names: Iterable[str]) -> None:
        """Refuse a check that the token does not list. A check runs with the gateway's own rights."""
        for name in names:
            if self.tenant and not self.is_delegated and name not in self.checks:
                listed = ", ".join(self.checks) or "none"
                message = f"This token may not ask for the check {name!r}. Its `checks` are: {listed}."
                message += " A turn that sets `checks` to [] runs none."
                raise TurnwardError("forbidden", message)

    def variables_for_checks(self, environment: Mapping[str, str], added: Iterable[str]) -> dict[str, str]:
        allowed = {*CHECK_VARIABLES, *added}
        return {name: value for name, value in environment.items() if not self.tenant or name in allowed}

    def require_params(self, params: Mapping[str, object]) -> None:
        """Refuse a forbidden one among the fields that go to the model's server as they are."""
        for name, value in params.items():
            if self._is_forbidden(name) and value:
                raise _forbidden_field(name)

    def require_request(self, original: Original) -> None:
        """Refuse a forbidden field of a proxied request. Its `model` is bound by `routes`, elsewhere."""
        if not self.tenant:
            return
        for name in original.fields.keys() - {"model", "input"}:
            if self._is_forbidden(name) and field_of(original, name):
                raise _forbidden_field(name)
        items = (
            field_of(original, "input", str | list[_InputItem]) if original.format == "responses" else None
        )
        if isinstance(items, list) and any(item.is_a_reference for item in items):
            raise _forbidden_field("item_reference")

    def may_ask_directly(self, api: FormatName) -> bool:
        """Whether it may reach a server outside a turn. One of Responses stores every tenant's replies."""
        return not self.tenant or api != "responses"

    def _is_forbidden(self, field: str) -> bool:
        name = field.lower()  # Some servers read a field in any case.
        if name in _OTHER_MODELS:
            return self.routes is not None
        return bool(self.tenant) and name in _STORED_BY_THE_SERVER


class NamedTenant(Struct, forbid_unknown_fields=True):
    """A request that is about one tenant."""

    tenant: TenantName


def tenant_named(name: object) -> str:
    """The name, if a tenant can have it."""
    return codec.validated({"tenant": name}, NamedTenant).tenant


class TokenRequest(NamedTenant):
    """What the operator asks for a tenant's token to allow."""

    ttl_s: Annotated[float, Meta(gt=0, le=MAX_TTL_SECONDS)] = 900
    session: Name | None = None
    preset: Name | None = None
    routes: Annotated[tuple[Name, ...], Meta(min_length=1, max_length=32)] | None = None
    checks: Annotated[tuple[Name, ...], Meta(max_length=32)] | None = None
    quota: Patch | None = None


class Totals(Struct, PlainData):
    """A sum of turns and what they spent."""

    turns: int = 0
    tokens: int = 0
    cost: float = 0


class TenantUsage(Struct, PlainData):
    """What a tenant's ended turns have spent, in this period of its quota and in all, and how many run."""

    period_ends: float
    """In seconds since 1970."""
    period: Totals
    total: Totals
    running: int


def _is_only_a_users(message: Message) -> bool:
    parts = message.content if isinstance(message.content, list) else []
    has_only_content = message == Message("user", message.content)
    return has_only_content and all(part.get("type") in _USERS_PARTS for part in parts)


def _forbidden_field(name: str) -> TurnwardError:
    if name.lower() in _OTHER_MODELS:
        return TurnwardError(
            "forbidden", f"This token has `routes`, so it cannot choose models with `{name}`."
        )
    message = f"The server's stored responses are not by tenant. Send the whole `input`, with no `{name}`."
    return TurnwardError("forbidden", message)


OPERATOR = Grant()
