"""A gateway's client, and the turns that it follows over its one connection."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

import msgspec
import trio
from msgspec import Struct

from turnward.actors.kernel.tasks import background
from turnward.protocol import codec
from turnward.protocol.commands import Opening, Resume, Start
from turnward.protocol.errors import TurnwardError
from turnward.protocol.events import Authorized, Error, ToolCalled, TurnEvent
from turnward.protocol.message import Message
from turnward.protocol.tenancy import TenantUsage, TokenRequest, tenant_named
from turnward.runtime.agent.functions import FunctionTool
from turnward.runtime.doors.python.api import Resuming, TurnHandle, warn_of
from turnward.runtime.doors.python.connecting import DEFAULT_URL, TIMEOUT, Address, ReconnectingSocket
from turnward.runtime.doors.python.remote_turn import RemoteTurn
from turnward.runtime.doors.python.renewal import TokenSource
from turnward.runtime.flows.live import Caller

T = TypeVar("T")

RECONNECT_FOR = 60.0
"""As long as a gateway keeps a detached turn by default."""


class _History(Struct):
    messages: list[Message]


class _Minted(Struct):
    token: str


class _Usage(Struct):
    tenants: dict[str, TenantUsage]


class _Saved(Struct):
    problems: list[str]


class Client(Resuming):
    """A gateway's turns, for a Trio program. It is made by `connect`. Tools that are functions run here."""

    def __init__(self, address: Address, nursery: trio.Nursery, reconnect_s: float) -> None:
        self._address = address
        self._turns = _Turns(address, nursery, reconnect_s)

    async def claim(self, turn: str, session: str, id: str, *, tenant: str | None = None) -> ToolCalled:
        """The call with this `id` in a turn that someone else holds, such as a browser, for you to run.

        It raises `not_found` unless the model made that call, it is approved, and nobody has claimed it.
        """
        which = {"turn": turn, "session": session, "id": id}
        return await self._ask("POST", _for(tenant, "/api/calls/claim"), ToolCalled, which)

    async def messages(self, session: str, *, tenant: str | None = None) -> list[Message]:
        """The messages in the session's history."""
        return (await self._ask("GET", _path_of(session, tenant), _History)).messages

    async def replace_messages(
        self, session: str, messages: Sequence[Message | Mapping[str, Any]], *, tenant: str | None = None
    ) -> None:
        """Make these the session's history. It is refused while a turn is adding to it."""
        await self._address.request("PUT", _path_of(session, tenant), {"messages": messages})

    async def delete_messages(self, session: str, *, tenant: str | None = None) -> None:
        """Stop the session's turn, and remove its history and its hits."""
        await self._address.request("DELETE", _path_of(session, tenant))

    async def revoke(self, tenant: str) -> None:
        """Refuse all the tokens that a tenant has been given so far, and stop their turns."""
        warn_of((await self._ask("POST", "/api/tokens/revoke", _Saved, {"tenant": tenant})).problems)

    async def erase(self, tenant: str) -> None:
        """Revoke a tenant, stop its turns, and remove all that is kept of it, on every node."""
        await self._address.request("DELETE", f"/api/tenants/{_quoted(tenant_named(tenant))}")

    async def _mint(self, asked: TokenRequest) -> str:
        return (await self._ask("POST", "/api/tokens", _Minted, asked)).token

    async def _usage(self, tenant: str | None) -> dict[str, TenantUsage]:
        return (await self._ask("GET", _for(tenant, "/api/usage"), _Usage)).tenants

    async def _ask(self, method: str, path: str, kind: type[T], body: object = None) -> T:
        answer: T = codec.decode(await self._address.request(method, path, body), kind)
        return answer

    def _follow(self, command: Resume, caller: Caller) -> AbstractAsyncContextManager[TurnHandle]:
        return self._turns.follow(command, caller)

    def _open(self, command: Opening, caller: Caller) -> AbstractAsyncContextManager[TurnHandle]:
        if caller.route:
            raise TurnwardError("bad_message", "A network client may choose the model, but not the route.")
        if caller.checks or caller.finder:
            raise TurnwardError("bad_message", "A network client names checks and markers, not functions.")
        if self._turns.connection.token.preset:  # Its functions only carry out the preset's tools.
            command.traceparent = None
        elif isinstance(command, Start):
            command.tools += [msgspec.to_builtins(FunctionTool(tool).spec) for tool in caller.tools]
            command.check_output = command.check_output or caller.output_type is not None
        return self._turns.follow(command, caller)


def _quoted(name: str) -> str:
    return quote(name, safe="").replace(".", "%2E")


def _for(tenant: str | None, path: str) -> str:
    return path if tenant is None else f"{path}?tenant={_quoted(tenant_named(tenant))}"


def _path_of(session: str, tenant: str | None) -> str:
    return _for(tenant, f"/api/sessions/{_quoted(session)}/messages")


class _Named(NamedTuple):
    """A turn, as its command named it."""

    tenant: str | None
    session: str | None
    turn: str | None


class _Turns:
    """The turns that one client follows, over its one connection."""

    def __init__(self, address: Address, nursery: trio.Nursery, reconnect_s: float) -> None:
        self.connection = ReconnectingSocket(address, self, reconnect_s)
        self._nursery = nursery
        self._resumes = reconnect_s > 0
        self._followed: dict[_Named, RemoteTurn] = {}

    @asynccontextmanager
    async def follow(self, command: Opening | Resume, caller: Caller) -> AsyncIterator[TurnHandle]:
        key = _Named(command.tenant, command.session, command.turn)
        turn = RemoteTurn(command, caller, self._nursery, self.connection.send)
        if self._followed.setdefault(key, turn) is not turn:
            raise TurnwardError("duplicate_turn", "This client already has an open turn of that name.")
        handle = TurnHandle(command, turn.receive, turn.tell)
        try:
            turn.greet()
            if isinstance(command, Opening):
                await turn.ready()  # A refusal raises here, as it does when embedded.
            yield handle
        finally:
            turn.leave()
            if not turn.detached:
                with trio.move_on_after(TIMEOUT, shield=True), suppress(TurnwardError):
                    if not turn.over:
                        handle.cancel()
                    await turn.wait_for_the_end()
            handle.ended = turn.ended
            del self._followed[key]
            with trio.CancelScope(shield=True):
                await turn.wait_for_the_tools()

    def heard(self, frame: str | bytes) -> None:
        with suppress(TurnwardError):  # An event of a kind that is newer than this client.
            self._dispatch(codec.decode(frame, TurnEvent | Error | Authorized, binary=True))

    def dropped(self, why: str) -> None:
        for turn in [turn for turn in self._followed.values() if not turn.over]:
            if not (self._resumes and turn.resume()):
                turn.fail("disconnected", why)

    def given_up(self, why: str) -> None:
        for turn in self._followed.values():
            turn.fail("disconnected", why)

    def can_wait(self) -> bool:
        return any(turn.detached and not turn.over for turn in self._followed.values())

    def _dispatch(self, event: TurnEvent | Error | Authorized) -> None:
        if isinstance(event, Authorized):
            return self.connection.token.take(event)
        named = _Named(event.tenant, event.session, event.turn)
        turn = self._followed.get(named) or self._followed.get(named._replace(session=None))
        if turn is None or turn.error:
            return None
        if isinstance(event, Error) and self._needs_a_new_token(turn, event):
            turn.has_renewed = True
            return self._nursery.start_soon(self._greet_with_a_new_token, turn, event)
        try:
            turn.take(event)
        except TurnwardError as error:  # What it had to send in answer could not be queued.
            turn.fail(error.code, str(error))

    def _needs_a_new_token(self, turn: RemoteTurn, refusal: Error) -> bool:
        """The token was revoked, or the computer slept through its renewal."""
        is_for_the_token = refusal.code == "unauthorized" and not turn.started
        return is_for_the_token and self.connection.token.can_be_renewed and not turn.has_renewed

    async def _greet_with_a_new_token(self, turn: RemoteTurn, refusal: Error) -> None:
        greeting = turn.greeting
        try:
            await self.connection.token.renew()
            if turn in self._followed.values() and not turn.over and turn.greeting is greeting:
                turn.greet()
        except TurnwardError as error:
            turn.fail(refusal.code, f"{refusal.message} {error}")


@asynccontextmanager
async def connect(
    url: str = DEFAULT_URL, *, token: TokenSource = None, reconnect_s: float = RECONNECT_FOR
) -> AsyncIterator[Client]:
    """Connect to the gateway at `url`. Detached turns resume after a drop of up to `reconnect_s` seconds."""
    async with background() as nursery:
        client = Client(Address(url, token), nursery, reconnect_s)
        await nursery.start(client._turns.connection.run)
        try:
            yield client
        finally:
            with trio.move_on_after(TIMEOUT):
                await client._turns.connection.aclose()
