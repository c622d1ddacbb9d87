"""When rows that fail one after another show that the rest would too. Pure."""

from turnward.actors.selector.decisions import HOPELESS
from turnward.protocol.errors import Failure
from turnward.runtime.doors.cli.batches.rows import Row

_OF_THE_SET_UP = ("no_model", "missing_extra", "check_cannot_run")
"""One row alone may have named a route or a check of its own."""
_OF_A_SERVER = ("upstream_unauthorized", "rate_limited", "upstream_unavailable", "breaker_open")


class FailureStreak:
    """The rows in a row that have failed for a cause which is unlikely to be their own."""

    def __init__(self) -> None:
        self.failed_before: set[int] = set()
        """The lines that failed in an earlier run. A server's refusal of these must not end every resume."""
        self._length = 0
        self._has_had_a_success = False

    def note_a_success(self) -> None:
        self._length = 0
        self._has_had_a_success = True

    def ends_the_batch(self, row: Row, failure: Failure) -> bool:
        """Count it. A refusal is the row's own, unless none has gone through, as with a wrong model."""
        is_refused = failure.code == "upstream_error" and not self._has_had_a_success
        is_the_servers = is_refused or failure.code in _OF_A_SERVER
        if failure.code in _OF_THE_SET_UP or (is_the_servers and row.number not in self.failed_before):
            self._length += 1
        elif not is_the_servers:
            self._length = 0
        return self._length >= HOPELESS
