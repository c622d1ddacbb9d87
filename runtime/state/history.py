"""What each session remembers, for clients that send only their new message."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from turnward.protocol.codec import packed
from turnward.protocol.conversation import Entry, unbound
from turnward.protocol.errors import TurnwardError
from turnward.protocol.exchanges import (
    LEAST_OF_A_TEXT,
    UNREVISED,
    Revision,
    as_heard,
    bytes_of,
    files_in,
    how_many_fit,
    shortened,
    size_of,
    without_files,
)
from turnward.protocol.settings import Quota, Settings
from turnward.protocol.tenancy import SessionKey
from turnward.runtime.state import StoreError, StoreHealth
from turnward.runtime.state.vault import HistoryVault, Room, Vault, update

log = logging.getLogger("turnward")

NOT_KEPT = "The exchange is over limits.history_chars, and was not kept."
MOST_SESSIONS = 100_000
"""Of a tenant whose quota does not say."""


class StoredExchange(Struct):
    """One exchange. A session's value in the vault is a JSON list of these."""

    entries: list[Entry]
    turn: str | None = None
    began: float = 0


HistoryEnd = tuple[str | None, float] | None
"""Tells the last exchange of a history from any other. None is an empty history."""


class NewExchange(NamedTuple):
    """A turn's exchange, and the history that the turn saw."""

    exchange: StoredExchange
    follows: HistoryEnd
    revision: Revision
    """What that history needed before the server took it."""


class Histories:
    """Reads and changes histories in a vault.

    Only whole exchanges are dropped, so no tool's output is orphaned.
    """

    def __init__(self, vault: HistoryVault, saves: Vault, health: StoreHealth, settings: Settings) -> None:
        self._health = health
        self._vault = vault
        self._saves = saves
        self._limits = settings.limits
        self._most = settings.limits.history_chars
        self._ttl = settings.history_ttl_s

    async def read(self, session: SessionKey) -> tuple[list[list[Entry]], HistoryEnd]:
        with self._health.watching():
            exchanges = _decoded(await self._vault.get(session.stored))
        return [kept.entries for kept in exchanges], _end_of(exchanges)

    async def append(self, session: SessionKey, new: NewExchange, quota: Quota) -> list[str]:
        """Add an exchange, and drop the oldest that no longer fit. Returns what its owner should be told."""
        exchange = new.exchange
        warnings = self._make_it_fit(exchange)
        if _size(exchange) > self._most:
            log.warning("an exchange over limits.history_chars was not kept", extra={"session": session.name})
            return [NOT_KEPT]

        def appended(kept: list[StoredExchange]) -> list[StoredExchange]:
            kept = _before(exchange, kept, new.follows)
            if _end_of(kept) == new.follows and new.revision != UNREVISED:
                kept = _revised(kept, new.revision)
            fitting = how_many_fit(map(_size, [exchange, *reversed(kept)]), self._most)
            if fitting > len(kept):
                return self._with_few_files([*kept, exchange])
            return self._with_few_files(_unbound([*kept, exchange][-fitting:]))

        await self._change(session, appended)
        return warnings + await self._make_room_for(session, quota)

    async def save_so_far(self, session: SessionKey, exchange: StoredExchange, follows: HistoryEnd) -> None:
        """Add a running turn's exchange, which its next write replaces. Nothing is dropped for it yet."""
        self._make_it_fit(exchange)
        [exchange] = self._with_few_files([exchange])
        if _size(exchange) > self._most:
            return

        def saved(old: bytes | None) -> bytes | None:
            return _encoded([*_before(exchange, _decoded(old), follows), exchange])

        with self._health.watching():
            await update(self._saves, session.stored, saved, self._ttl)

    async def cut(self, session: SessionKey, turn: str, keep: int, asked_at: float) -> None:
        """Shorten what was said in the last turn of that name that had begun by then."""

        def as_far_as_heard(kept: list[StoredExchange]) -> list[StoredExchange]:
            named = [place for place, one in enumerate(kept) if one.turn == turn and one.began <= asked_at]
            if not named:
                return kept
            place = named[-1]
            heard = as_heard(kept[place].entries, keep)
            if heard is kept[place].entries:
                return kept
            kept[place].entries = heard
            return kept[: place + 1] + _unbound(kept[place + 1 :])

        await self._change(session, as_far_as_heard)

    async def replace(self, session: SessionKey, entries: list[Entry], quota: Quota) -> None:
        exchanges: list[StoredExchange] = []
        for entry in entries:
            if not exchanges or (entry.role == "user" and not entry.outputs):
                exchanges.append(StoredExchange([], began=time.time()))
            exchanges[-1].entries.append(entry)
        if sum(map(_size, exchanges)) > self._most:
            raise TurnwardError(
                "too_large", f"A history holds {self._most} characters (limits.history_chars)."
            )
        if sum(map(bytes_of, files_in(entries))) > (most := self._limits.history_file_bytes):
            raise TurnwardError(
                "too_large", f"A history holds {most} bytes of files (limits.history_file_bytes)."
            )
        with self._health.watching():
            await update(self._vault, session.stored, lambda old: _encoded(exchanges), self._ttl)
        await self._make_room_for(session, quota)

    async def erase(self, session: SessionKey) -> None:
        with self._health.watching():
            await update(self._vault, session.stored, lambda old: None, self._ttl)

    async def erase_tenant(self, tenant: str) -> None:
        with self._health.watching():
            await self._vault.erase(tenant)

    def _make_it_fit(self, exchange: StoredExchange) -> list[str]:
        """Shorten an exchange that is too large alone. Its calls stay, or they could be made again."""
        whole = exchange.entries
        warnings = []
        if sum(map(bytes_of, files_in(whole))) > self._limits.history_file_bytes:
            warnings.append("The message's files are over limits.history_file_bytes, so not all were kept.")
        if _size(exchange) <= self._most:
            return warnings
        has_calls = any(entry.calls for entry in whole)
        chars = self._most
        exchange.entries = shortened(whole, chars)
        while has_calls and _size(exchange) > self._most / 2 and chars > LEAST_OF_A_TEXT:
            chars //= 2
            exchange.entries = shortened(whole, chars)
        return [*warnings, "The exchange is over limits.history_chars, so the history has it shortened."]

    def _with_few_files(self, exchanges: list[StoredExchange]) -> list[StoredExchange]:
        """The newest files that fit stay, and the others become marks."""
        newest_first = [file for exchange in exchanges for file in files_in(exchange.entries)][::-1]
        fitting = how_many_fit(map(bytes_of, newest_first), self._limits.history_file_bytes)
        if not (going := newest_first[fitting:]):
            return exchanges
        return _unbound([replace(one, entries=without_files(one.entries, going)) for one in exchanges])

    async def _make_room_for(self, session: SessionKey, quota: Quota) -> list[str]:
        """Hold a tenant to its quota, at the cost of its own oldest histories."""
        if not session.tenant:
            return []
        room = Room(quota.sessions or MOST_SESSIONS, quota.history_bytes or self._limits.history_bytes)
        dropped = 0
        with suppress(StoreError), self._health.watching():  # The change is made, and the next will trim.
            dropped = await self._vault.trim(session.stored, room)
        if not dropped:
            return []
        log.warning(
            "a tenant's oldest histories were dropped", extra={"tenant": session.tenant, "count": dropped}
        )
        return [f"This tenant's histories are at its quota, so the oldest {dropped} of them went."]

    async def _change(
        self, session: SessionKey, change: Callable[[list[StoredExchange]], list[StoredExchange]]
    ) -> None:
        with self._health.watching():
            await update(self._vault, session.stored, lambda old: _encoded(change(_decoded(old))), self._ttl)


def _before(
    exchange: StoredExchange, kept: list[StoredExchange], follows: HistoryEnd
) -> list[StoredExchange]:
    """The history that an exchange is to be added to, without what its turn has saved so far."""
    kept = [one for one in kept if (one.turn, one.began) != (exchange.turn, exchange.began)]
    was_overtaken = kept and _end_of(kept) != follows and kept[-1].began > exchange.began
    if was_overtaken:  # The others went on while this process did not answer.
        raise TurnwardError("session_busy", "The history was changed elsewhere while this turn ran.")
    return kept


def _revised(exchanges: list[StoredExchange], revision: Revision) -> list[StoredExchange]:
    revised = revision.of([exchange.entries for exchange in exchanges])
    staying = zip(exchanges[revision.forgotten :], revised, strict=True)
    return [replace(exchange, entries=unbound(entries)) for exchange, entries in staying]


def _unbound(exchanges: list[StoredExchange]) -> list[StoredExchange]:
    return [replace(exchange, entries=unbound(exchange.entries)) for exchange in exchanges]


def _end_of(exchanges: list[StoredExchange]) -> HistoryEnd:
    return (exchanges[-1].turn, exchanges[-1].began) if exchanges else None


def _decoded(value: bytes | None) -> list[StoredExchange]:
    try:
        return msgspec.json.decode(value or b"[]", type=list[StoredExchange])
    except (ValueError, RecursionError, msgspec.DecodeError):
        raise StoreError("This session's history is damaged. Replace or delete it.", damaged=True) from None


def _encoded(exchanges: list[StoredExchange]) -> bytes | None:
    return packed(exchanges, msgspec.json.encode) if exchanges else None


def _size(exchange: StoredExchange) -> int:
    return size_of(exchange.entries)
