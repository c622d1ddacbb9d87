"""When rows that fail one after another show that the rest would too. Pure."""

import re

from turnward.actors.selector.decisions import HOPELESS
from turnward.protocol.errors import Failure
from turnward.runtime.doors.cli.batches.rows import Row

_OF_THE_SET_UP = ("no_model", "missing_extra", "check_cannot_run")
_OF_A_SERVER = ("upstream_unauthorized", "rate_limited", "upstream_unavailable", "breaker_open")
_NO_SUCH_MODEL = re.compile(r"(?:invalid|unknown|no such) model|model .{0,80}(?:not found|not exist)", re.I)


class FailureStreak:
    """The rows since the last success that have failed for a cause which is seldom a row's own."""

    def __init__(self) -> None:
        self.failed_before: set[int] = set()
        """The lines that failed in an earlier run. They do not count, or they could end every resume."""
        self._length = 0

    def note_a_success(self) -> None:
        self._length = 0

    def ends_the_batch(self, row: Row, failure: Failure) -> bool:
        """Count this failure, if it is such a one."""
        may_recur = failure.code in (*_OF_THE_SET_UP, *_OF_A_SERVER) or _is_of_a_wrong_model(failure)
        if may_recur and row.number not in self.failed_before:
            self._length += 1
        return self._length >= HOPELESS


def _is_of_a_wrong_model(failure: Failure) -> bool:
    return failure.status == 404 or (failure.status == 400 and bool(_NO_SUCH_MODEL.search(failure.message)))
