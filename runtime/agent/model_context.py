"""What a turn's model is shown: the system prompt, as much history as fits, and what the turn adds."""

from collections.abc import Iterable
from itertools import accumulate

from turnward.protocol.conversation import Entry, unbound
from turnward.protocol.exchanges import size_of


class ModelContext:
    """Requests hold `entries` itself, so they see whatever is added to it or taken from it."""

    def __init__(self, system: str | None) -> None:
        self.entries = [Entry.of("system", system)] if system else []
        self.forgotten = 0
        """How many of the history's oldest exchanges have been left out."""
        self._history_from = len(self.entries)
        self._history: list[list[Entry]] = []
        self._added_from: int | None = None

    @property
    def added(self) -> list[Entry] | None:
        """The user's message and the steps since. None if the turn was stopped before it had begun."""
        return None if self._added_from is None else self.entries[self._added_from :]

    def begin_with(self, conversation: Iterable[Entry]) -> None:
        """A caller's own conversation is never shortened."""
        self.entries += conversation
        self._added_from = len(self.entries)

    def go_on_from(self, history: list[list[Entry]], message: Entry) -> None:
        self._history = history
        self.begin_with(entry for exchange in history for entry in exchange)
        self.entries.append(message)

    def forget_the_oldest(self) -> bool:
        """Leave out a quarter of the history the first time, and then half. False if none is left.

        Servers seldom say by how much a request is too long, and they do not charge for refusing it.
        """
        if not self._history or self._added_from is None:
            return False
        sizes = [size_of(exchange) for exchange in self._history]
        room = sum(sizes) * (0.5 if self.forgotten else 0.75)
        fitting = len([size for size in accumulate(reversed(sizes)) if size <= room])
        going = len(sizes) - fitting
        if going > 1 and not fitting:  # The newest goes last, however large it is.
            going -= 1
        entries_going = sum(map(len, self._history[:going]))
        first = self._history_from
        self.entries[first:] = unbound(self.entries[first + entries_going :])
        self._added_from -= entries_going
        del self._history[:going]
        self.forgotten += going
        return True
