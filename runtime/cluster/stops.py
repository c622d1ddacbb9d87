"""Stops turns wherever they run: by a cancel, or by the revocation of their token.

Each goes straight to the other processes. It is stored as well, for one that cannot be reached just now, or
that shares only our store.
"""

import logging
import math
import time
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Mapping

import trio
from cachetools import LRUCache, TTLCache

from turnward.actors.ledger import Ledger
from turnward.protocol.codec import Ask
from turnward.protocol.commands import Cancel
from turnward.protocol.errors import Failure, Stop, TurnwardError
from turnward.protocol.records import StoredCancel
from turnward.protocol.tenancy import MAX_TTL_SECONDS, OPERATOR, Grant, TurnKey
from turnward.runtime.cluster.cluster import Cluster
from turnward.runtime.flows.live import HOST, LiveTurn
from turnward.runtime.flows.live_run import LiveRun
from turnward.runtime.state.store import EVERY_TENANT, Store

log = logging.getLogger("turnward")

MAX_CANCELS = 1_000
MAX_PASSED_ON = 256
"""In a window, for each tenant, or each session that a token is bound to.

Such a cancel costs every process work, even if no such turn is running.
"""
WINDOW_SECONDS = 5.0


class _Cancelled(Ask[None]):
    row: str
    cancel: StoredCancel


class Cancels:
    """Stops turns here, passes on the cancels of turns that are not here, and obeys those of the others."""

    def __init__(
        self,
        cluster: Cluster,
        ledger: Ledger,
        live: Mapping[TurnKey, LiveTurn],
        runs: Collection[LiveRun],
        cut_history: Callable[[TurnKey, int, float], None],
    ) -> None:
        self._cluster = cluster
        self._ledger = ledger
        self._live = live
        self._runs = runs
        self._cut_history = cut_history
        self._obeyed: LRUCache[str, bool] = LRUCache(4 * MAX_CANCELS)
        self._passed_on: Counter[tuple[str, str | None]] = Counter()
        self._window_ends = -math.inf
        cluster.hear(_Cancelled, lambda told: self._obey_once(told.row, told.cancel))
        ledger.when_adopted("cancels", self._obey_stored)

    def cancel(self, key: TurnKey, keep: int | None = None, grant: Grant = OPERATOR) -> None:
        """Stop the turn wherever it runs. It never waits."""
        cancel = StoredCancel(key.session.stored, key.name, time.time(), keep, HOST)
        for run in self._runs:
            run.obey(key)
        if running := self._live.get(key):
            running.deliver(Cancel(turn=key.name, keep=keep))
        else:
            self._require_allowance(key.session.tenant, grant.session)
            self._pass_on(cancel)
        if keep is not None:
            self._cut_history(key, keep, cancel.time)

    def forget(self, tenant: str) -> None:
        for row, cancel in list(self._ledger.rows("cancels").items()):
            if cancel.key.session.tenant == tenant:
                self._ledger.delete("cancels", row)

    def _require_allowance(self, tenant: str | None, bound_to: str | None) -> None:
        now = trio.current_time()
        if now >= self._window_ends:
            self._passed_on.clear()
            self._window_ends = now + WINDOW_SECONDS
        if not tenant:
            return
        self._passed_on[tenant, bound_to] += 1
        if self._passed_on[tenant, bound_to] > MAX_PASSED_ON:
            message = f"This caller has sent {MAX_PASSED_ON} cancels for turns that are not running here."
            raise TurnwardError.of(Failure("busy", message, retry_after=math.ceil(self._window_ends - now)))

    def _pass_on(self, cancel: StoredCancel) -> None:
        row = uuid.uuid4().hex
        self._obeyed[row] = True
        self._cluster.tell_others(_Cancelled(row, cancel))
        self._make_room()
        self._ledger.put("cancels", row, cancel)

    def _make_room(self) -> None:
        """Drop the oldest cancel of the tenant that has most, so that one cannot push out another's."""
        rows = self._ledger.rows("cancels")
        if len(rows) >= MAX_CANCELS:
            tenants = {row: cancel.key.session.tenant for row, cancel in rows.items()}
            held = Counter(tenants.values())
            self._ledger.delete("cancels", min(rows, key=lambda row: (-held[tenants[row]], rows[row].time)))

    def _obey_stored(self) -> None:
        for row, cancel in list(self._ledger.rows("cancels").items()):
            self._obey_once(row, cancel)

    def _obey_once(self, row: str, cancel: StoredCancel) -> None:
        """Obey a cancel the first time that it comes, and not on a later turn of the same name."""
        if self._obeyed.get(row):
            return
        self._obeyed[row] = True
        for run in self._runs:
            run.obey(cancel.key)
        running = self._live.get(cancel.key)
        if running and running.began_by(cancel.time, cancel.host):
            running.deliver(Cancel(turn=cancel.turn, keep=cancel.keep))
        if cancel.keep is not None:
            try:
                self._cut_history(cancel.key, cancel.keep, cancel.time)
            except TurnwardError as error:
                log.error("a history could not be changed", extra={"cause": str(error)})


RETRY_SECONDS = 1.0
MAX_BEING_ERASED = 100_000
ERASING_SECONDS = 60.0
"""How long a tenant is held back if the process that was erasing it dies."""
_LOGIN = "\x1flogin "
"""What a login's key begins with, among the revocations. No tenant's name can."""
REVOKED = Failure("unauthorized", "The token has been revoked.")


class _Revoked(Ask[None]):
    times: dict[str, float]


class _ListRevoked(Ask[dict[str, float]]):
    pass


class Revocations:
    """For each tenant, the time before which its tokens are no longer good."""

    def __init__(
        self, cluster: Cluster, ledger: Ledger, store: Store | None, live: Mapping[TurnKey, LiveTurn]
    ) -> None:
        self._cluster = cluster
        self._ledger = ledger
        self._store = store
        self._live = live
        self._began = time.time()
        self._held_back: TTLCache[str, None] = TTLCache(MAX_BEING_ERASED, ERASING_SECONDS)
        cluster.hear(_Revoked, lambda told: self._add(told.times))
        cluster.hear(_ListRevoked, lambda asked: dict(ledger.rows("revoked")))
        ledger.when_adopted("revoked", self._stop_revoked_turns)

    async def revoke(self, tenant: str) -> None:
        """Refuse every token that the tenant has now, and stop the turns that they started."""
        for name, at in list(self._ledger.rows("revoked").items()):
            if at < time.time() - MAX_TTL_SECONDS:  # Its tokens have all expired.
                self._ledger.delete("revoked", name)
        times = {tenant: time.time()}
        self._add(times)
        await self._cluster.ask_others(_Revoked(times))

    async def log_out(self, login: str) -> None:
        """Refuse every copy of a browser's cookie."""
        await self.revoke(_LOGIN + login)

    def is_logged_in(self, login: str, issued: float) -> bool:
        """While the store cannot be read, the operator can still log in anew, to see what is wrong."""
        times = self._ledger.rows("revoked")
        may_have_missed_it = self._store and not self._store.is_known and issued < self._began
        return not (may_have_missed_it or _LOGIN + login in times or issued <= times.get(EVERY_TENANT, 0))

    def hold_back(self, tenant: str) -> None:
        """While a tenant is being erased, its turns and changes to its histories are refused."""
        self._held_back[tenant] = None

    def let_in(self, tenant: str) -> None:
        self._held_back.pop(tenant, None)

    async def catch_up(self, task_status: trio.TaskStatus[None]) -> None:
        """Ask the others for revocations that they could not store. Any that is silent is asked again."""
        complete = await self._ask_the_others()
        task_status.started()
        while not complete:
            await trio.sleep(RETRY_SECONDS)
            complete = await self._ask_the_others()

    async def _ask_the_others(self) -> bool:
        answers = await self._cluster.ask_others(_ListRevoked())
        for times in answers.values:
            self._add(times)
        return answers.complete

    def require_current(self, grant: Grant) -> None:
        """Refuse a token unless it is known to be good. Only a stop is let past this."""
        self.require_unrevoked(grant)
        grant.require_unexpired()
        if grant.tenant and grant.tenant in self._held_back:
            raise TurnwardError("busy", "This tenant is being erased. Try again.")
        if grant.tenant and self._store and not self._store.is_known:
            message = "The gateway cannot read its store, so it cannot tell whether this token was revoked."
            raise TurnwardError("store_failed", message)

    def require_unrevoked(self, grant: Grant) -> None:
        if self._is_revoked(grant):
            raise TurnwardError.of(REVOKED)

    def _is_revoked(self, grant: Grant) -> bool:
        if not grant.tenant:
            return False
        times = self._ledger.rows("revoked")
        return bool(grant.issued <= max(times.get(grant.tenant, 0), times.get(EVERY_TENANT, 0)))

    def _add(self, times: Mapping[str, float]) -> None:
        for tenant, at in times.items():
            if at > self._ledger.rows("revoked").get(tenant, 0):
                self._ledger.put("revoked", tenant, at)
        self._stop_revoked_turns()

    def _stop_revoked_turns(self) -> None:
        for live in self._live.values():
            if self._is_revoked(live.grant):
                live.stop(Stop.of(REVOKED))
