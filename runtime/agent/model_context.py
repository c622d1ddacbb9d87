"""What a turn's model is shown: the system prompt, as much history as is taken, and the turn's own."""

from collections.abc import Iterable
from functools import partial
from itertools import accumulate, takewhile

from turnward.protocol.conversation import Entry, unbound
from turnward.protocol.exchanges import (
    LEAST_OF_A_TEXT,
    UNREVISED,
    Revision,
    broke_off_after_a_step,
    shortened,
    size_of,
    with_last_results_withheld,
)

SHORTER_AND_SHORTER = (2_000, 500, LEAST_OF_A_TEXT)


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
        """If the last turn broke off at a result, that may be what the server refuses. False if not."""
        is_unproven = self._history and broke_off_after_a_step(self._history[-1])
        if not is_unproven or self._has_replied or self.tried.changed:
            return False
        self._try(self.tried._replace(changed=1, change=with_last_results_withheld))
        return True

    def make_smaller(self) -> bool:
        """Leave out a quarter of the history the first time, and then half. False if no more can go.

        Servers seldom say by how much a request is too long, and they do not charge for refusing it. The
        calls that this turn could repeat are shortened first, and go only if the model cannot reply at all.
        """
        kept = self.tried.of(self._history)
        guarded = min(self._newest_with_calls(), len(kept))
        others = len(kept) - guarded
        if guarded and self._lengths and (not others or self._is_mostly_a_long_result(kept)):
            shorten = partial(shortened, chars=self._lengths.pop(0))
            self._try(self.tried._replace(changed=guarded, change=shorten))
        elif others:
            self._forget(min(self._oldest_to_go(kept), others))
        elif kept and not self._has_replied:
            self._forget(self._oldest_to_go(kept))
        else:
            return False
        return True

    def _newest_with_calls(self) -> int:
        """How many of the newest exchanges have calls: the earlier tries at this message, or the last."""
        if not (self._history and self.added):
            return 0
        message = self.added[0].text
        tries = list(takewhile(lambda exchange: exchange[0].text == message, reversed(self._history)))
        newest = tries or self._history[-1:]
        return len(newest) if any(entry.calls for exchange in newest for entry in exchange) else 0

    def _is_mostly_a_long_result(self, kept: list[list[Entry]]) -> bool:
        """Then shortening the newest exchange gains more than forgetting all the others would."""
        gain = size_of(kept[-1]) - size_of(shortened(kept[-1], SHORTER_AND_SHORTER[0]))
        return gain > sum(map(size_of, kept[:-1]))

    def _oldest_to_go(self, kept: list[list[Entry]]) -> int:
        sizes = [size_of(exchange) for exchange in kept]
        room = sum(sizes) * (0.5 if self.tried.forgotten else 0.75)
        fitting = len([size for size in accumulate(reversed(sizes)) if size <= room])
        return max(len(kept) - max(fitting, 1), 1)  # The newest goes last, however large it is.

    def _forget(self, more: int) -> None:
        self._try(self.tried._replace(forgotten=self.tried.forgotten + more))

    def _try(self, revision: Revision) -> None:
        history = [entry for exchange in revision.of(self._history) for entry in exchange]
        self.entries[self._history_from :] = unbound([*history, *(self.added or ())])
        self._added_from = self._history_from + len(history)
        self.tried = revision
