"""The one record of each server's health: its failures, its breakers, its quirks and its prices.

A request can fail for what is in it, so what one caller's requests teach is held against that caller alone.
"""

import math
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

import trio
from cachetools import LRUCache

from turnward.actors.turn.model_turn import CompletionJob
from turnward.actors.upstream.prices import Tariff
from turnward.protocol.errors import Failure, TurnwardError
from turnward.protocol.formats.failures import MAX_RETRY_AFTER
from turnward.protocol.formats.quirks import may_be_quoted, occasion_of
from turnward.protocol.tenancy import SessionKey

SUSPECT_AFTER = 5
PROBES = 3
PROBE_SECONDS = 0.5
OPEN_SECONDS = 5.0
DOWN_SECONDS = 5.0
"""How long a server that failed is asked last, if there is another to ask. Then one request tries it."""
MAX_CALLERS = 1_024
MAX_QUIRKS = 1_024


class Silence(TurnwardError):
    """The one `timeout` that is no caller's choice: the server sent nothing for the operator's deadline."""


def is_servers_fault(error: TurnwardError) -> bool:
    return isinstance(error, Silence) or error.failure.consequences.blame == "server"


class Breaker:
    """After a run of failures, attempts go one at a time. If those fail too, all are refused a while.

    The middle step lets a burst that failed together, as at a rate limit, recover in full.
    """

    def __init__(self, *, suspect: bool) -> None:
        self._failures = SUSPECT_AFTER if suspect else 0
        self._failed_probes = 0
        self._open_until = -math.inf
        self._probe_at = -math.inf
        self._last: tuple[SessionKey, Failure] | None = None
        self._probe = trio.Lock()

    @asynccontextmanager
    async def attempt(self, session: SessionKey) -> AsyncIterator[None]:
        if self._failures >= SUSPECT_AFTER:
            async with self._probe:
                self._require_closed(session)
                if self._failures >= SUSPECT_AFTER:
                    await trio.sleep_until(self._probe_at)
                    with self._counted(session, probe=True):
                        yield
                    return
        with self._counted(session, probe=False):
            yield

    def _require_closed(self, session: SessionKey) -> None:
        """A server's error may quote a prompt, so only the session that got it is told its words."""
        if self._last and trio.current_time() < self._open_until:
            whose, failure = self._last
            cause = failure.message if whose == session else f"Its last error was {failure.code}."
            raise TurnwardError("breaker_open", f"The verifier keeps failing. {cause}")

    @contextmanager
    def _counted(self, session: SessionKey, *, probe: bool) -> Iterator[None]:
        try:
            yield
        except TurnwardError as error:
            if is_servers_fault(error):
                self._last = (session, error.failure.brief())
                self._failures += 1
                if probe:
                    self._failed_probes += 1
                wait = error.failure.retry_after or PROBE_SECONDS
                self._probe_at = trio.current_time() + (wait if wait <= MAX_RETRY_AFTER else 0)
                if self._failed_probes >= PROBES:
                    self._open_until = trio.current_time() + OPEN_SECONDS
            raise
        self._failures = 0
        self._failed_probes = 0
        self._open_until = -math.inf


class ServerHealth:
    """What is known of one model on one server."""

    def __init__(self, new_tariff: Callable[[], Tariff]) -> None:
        self._new_tariff = new_tariff
        self._tariffs: LRUCache[str | None, Tariff] = LRUCache(MAX_CALLERS)
        """By tenant."""
        self.down_for = ""
        """The code of the latest failure that made it count as down."""
        self._failures_in_a_row = 0
        self._down_until: LRUCache[str | None, float] = LRUCache(MAX_CALLERS)
        """By tenant."""
        self._breakers: LRUCache[str | SessionKey, Breaker] = LRUCache(MAX_CALLERS)
        self._quirks: dict[str, LRUCache[bytes, bool]] = {}
        """For each, the occasions on which it was needed."""

    def tariff_for(self, tenant: str | None) -> Tariff:
        if tenant not in self._tariffs:
            self._tariffs[tenant] = self._new_tariff()
        return self._tariffs[tenant]

    def is_down_for(self, session: SessionKey) -> bool:
        return trio.current_time() < self._down_until.get(session.tenant, -math.inf)

    def note_trying(self, session: SessionKey) -> None:
        if session.tenant in self._down_until:  # The tenant's other requests go elsewhere meanwhile.
            self._down_until[session.tenant] = trio.current_time() + DOWN_SECONDS

    def note_failure(self, session: SessionKey, failure: Failure) -> None:
        self.down_for = failure.code
        self._failures_in_a_row += 1
        wait = min(max(failure.retry_after or 0, DOWN_SECONDS), MAX_RETRY_AFTER)
        self._down_until[session.tenant] = trio.current_time() + wait

    def note_success(self) -> None:
        self._failures_in_a_row = 0
        if self._down_until:
            self._down_until.clear()

    def breaker_for(self, session: SessionKey) -> Breaker:
        """The breaker of a tenant, or else of the session.

        A newcomer to a failing server begins with one request.
        """
        caller = session.tenant or session
        if caller not in self._breakers:
            self._breakers[caller] = Breaker(suspect=self._failures_in_a_row >= SUSPECT_AFTER)
        return self._breakers[caller]

    def quirks_for(self, job: CompletionJob) -> frozenset[str]:
        return frozenset(quirk for quirk, known in self._quirks.items() if known.get(_occasion(quirk, job)))

    def learn(self, quirk: str, job: CompletionJob) -> None:
        """Remember a quirk, for requests like this one.

        It failed without the quirk, and succeeded with it.
        """
        if may_be_quoted(quirk, job.request):
            return
        self._quirks.setdefault(quirk, LRUCache(MAX_QUIRKS))[_occasion(quirk, job)] = True


def is_for_everyone(quirk: str, job: CompletionJob) -> bool:
    return not _occasion(quirk, job)


def _occasion(quirk: str, job: CompletionJob) -> bytes:
    return occasion_of(quirk, job.request, job.session.tenant, job.session.name)
