"""Keeps a connection's token current, by asking the caller's function for a new one in good time."""

import inspect
import logging
import math
from collections.abc import Awaitable, Callable

import trio

from turnward.protocol.commands import Authorize
from turnward.protocol.errors import TurnwardError
from turnward.protocol.events import Authorized
from turnward.runtime.agent.functions import call_user_function, is_async

log = logging.getLogger("turnward")

TokenSource = str | Callable[[], str | Awaitable[str]] | None
"""A function is asked for each connection, and again before its last token expires."""
RENEW_AFTER = 0.75
"""Of the time that a token has left."""
LEAST_PAUSE_SECONDS = 0.2
TOKEN_SECONDS = 20.0
RENEWAL_SECONDS = 30.0


async def token_from(source: TokenSource) -> str | None:
    if not callable(source):
        return source
    with trio.move_on_after(TOKEN_SECONDS):
        if is_async(source):
            token = source()
        else:  # A lambda may give a coroutine, which Trio lets a thread return only inside something else.
            [token] = await call_user_function(lambda: [source()])
        fetched: str = await token if inspect.isawaitable(token) else token
        return fetched
    raise TurnwardError("cannot_connect", f"The function for a token gave none within {TOKEN_SECONDS:g} s.")


class ConnectionToken:
    """The gateway says how long a token has left, so the two clocks need not agree."""

    def __init__(self, source: TokenSource, send: Callable[[Authorize], None]) -> None:
        self.preset: str | None = None
        self.can_be_renewed = callable(source)
        self._source = source
        self._send = send
        self._expires_at = math.inf
        self._renewals = 0
        self._renewing = trio.Lock()
        self._answer = Authorized()
        self._answered = trio.Event()

    def take(self, answer: Authorized) -> None:
        self.preset = answer.preset
        left = math.inf if answer.expires_in_s is None else answer.expires_in_s
        self._expires_at = trio.current_time() + left
        self._answer = answer
        self._answered.set()

    async def keep_renewing(self) -> None:
        while self.can_be_renewed:
            left = self._expires_at - trio.current_time()
            await trio.sleep(max(RENEW_AFTER * left, LEAST_PAUSE_SECONDS) if left > 0 else RENEWAL_SECONDS)
            try:
                await self.renew()
            except TurnwardError as error:
                log.warning("%s", error)

    async def renew(self) -> None:
        """Turns that are refused together share one renewal."""
        renewals = self._renewals
        async with self._renewing:
            if renewals == self._renewals:
                await self._ask()
                self._renewals += 1

    async def _ask(self) -> None:
        try:
            with trio.fail_after(RENEWAL_SECONDS):
                token = await token_from(self._source)
                self._answered = trio.Event()
                self._send(Authorize(str(token)))
                await self._answered.wait()
        except Exception as error:  # The caller's function may raise anything.
            raise _not_renewed(str(error) or type(error).__name__) from error
        if self._answer.error:
            raise _not_renewed(self._answer.error.message)


def _not_renewed(why: str) -> TurnwardError:
    return TurnwardError("unauthorized", f"The token could not be renewed: {why}")
