"""What a turn's model is shown: the system prompt, as much history as is taken, and the turn's own."""

from collections.abc import Iterable
from itertools import takewhile

from turnward.protocol.conversation import Entry, unbound
from turnward.protocol.exchanges import (
    LEAST_OF_A_TEXT,
    UNREVISED,
    Revision,
    came_to_nothing,
    has_untried_results,
    how_many_fit,
    opens_with,
    shortened,
    size_of,
)

SHORTER_AND_SHORTER = (2_000, 500, LEAST_OF_A_TEXT)
MOST_IN_DOUBT = 8
"""Each costs a request."""


class ModelContext:
    """Requests hold `entries` itself, so they see whatever is added to it or taken from it."""

    def __init__(self, system: str | None) -> None:
        self.entries = [Entry.of("system", system)] if system else []
        self.tried = UNREVISED
        """The history as the latest request had it."""
        self.accepted = UNREVISED
        """The history as a server last took it. Only this is stored, so a hopeless request costs none."""
        self._history_from = len(self.entries)
        self._history: list[list[Entry]] = []
        self._added_from: int | None = None
        self._lengths = list(SHORTER_AND_SHORTER)
        self._has_replied = False
        self._was_refused = False

    @property
    def added(self) -> list[Entry] | None:
        """The user's message and the steps since. None if the turn was stopped before it had begun."""
        return None if self._added_from is None else self.entries[self._added_from :]

    def begin_with(self, conversation: Iterable[Entry]) -> None:
        """A caller's own conversation is never changed."""
        self.entries += conversation
        self._added_from = len(self.entries)

    def go_on_from(self, history: list[list[Entry]], message: Entry) -> None:
        self._history = history
        self.begin_with(entry for exchange in history for entry in exchange)
        self.entries.append(message)

    def note_a_reply(self) -> None:
        self._has_replied = True
        self.accepted = self.tried

    def withhold_a_result(self) -> bool:
        """The last turns may have left a result that the server refuses. False if that is ruled out.

        The first time, the same request is made again, so that a passing fault destroys no result. Then one
        more exchange loses its last results each time, from the newest back.
        """
        in_doubt = [age for age in self._ages_of_untried_results() if age > self.tried.withheld]
        if not in_doubt or self._has_replied:
            return False
        if self._was_refused:
            self._try(self.tried._replace(withheld=in_doubt[0]))
        self._was_refused = True
        return True

    def make_smaller(self) -> bool:
        """Leave out a quarter of the history the first time, and then half. False if no more can go.

        Servers seldom say by how much a request is too long, and they do not charge for refusing it. The
        calls that this turn could repeat are shortened first, and go only if the model cannot reply at all.
        """
        kept = self.tried.of(self._history)
        guarded = min(self._newest_with_calls(), len(kept))
        others = len(kept) - guarded
        if guarded and self._lengths and (not others or _is_mostly_long_texts(kept[others:], kept[:others])):
            self._try(self.tried._replace(shortened=guarded, chars=self._lengths.pop(0)))
        elif others:
            self._forget(min(self._oldest_to_go(kept), others))
        elif kept and not self._has_replied:
            self._forget(self._oldest_to_go(kept))
        else:
            return False
        return True

    def _ages_of_untried_results(self) -> list[int]:
        """Among the exchanges since a server last answered in full. The newest has an age of 1."""
        ages = []
        for age, exchange in enumerate(reversed(self._history), 1):
            if has_untried_results(exchange):
                ages.append(age)
            elif not came_to_nothing(exchange):
                break
        return ages[:MOST_IN_DOUBT]

    def _newest_with_calls(self) -> int:
        """How many of the newest exchanges reach back to the calls that this turn could repeat."""
        message = self.added[0].text if self.added else ""

        def is_a_try(exchange: list[Entry]) -> bool:
            return came_to_nothing(exchange) or opens_with(exchange, message)

        tries = len(list(takewhile(is_a_try, reversed(self._history))))
        for count in (tries, tries + 1):
            if count and any(entry.calls for exchange in self._history[-count:] for entry in exchange):
                return count
        return 0

    def _oldest_to_go(self, kept: list[list[Entry]]) -> int:
        sizes = [size_of(exchange) for exchange in kept]
        room = sum(sizes) * (0.5 if self.tried.forgotten else 0.75)
        fitting = how_many_fit(reversed(sizes), room)
        return max(len(kept) - max(fitting, 1), 1)  # The newest goes last, however large it is.

    def _forget(self, more: int) -> None:
        self._try(self.tried._replace(forgotten=self.tried.forgotten + more))

    def _try(self, revision: Revision) -> None:
        history = [entry for exchange in revision.of(self._history) for entry in exchange]
        self.entries[self._history_from :] = unbound([*history, *(self.added or ())])
        self._added_from = self._history_from + len(history)
        self.tried = revision


def _is_mostly_long_texts(newest: list[list[Entry]], others: list[list[Entry]]) -> bool:
    """Whether shortening the newest exchanges gains more than forgetting all the others would."""
    entries = [entry for exchange in newest for entry in exchange]
    gain = size_of(entries) - size_of(shortened(entries, SHORTER_AND_SHORTER[0]))
    return gain > sum(map(size_of, others))
