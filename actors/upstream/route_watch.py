"""What the operator is told of one server: how its latest request went. No request is routed by it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import trio

from turnward.actors.turn.model_turn import CompletionJob
from turnward.actors.upstream.health import is_servers_fault
from turnward.protocol.errors import Failure, TurnwardError
from turnward.protocol.records import NO_SUCH_ADDRESS, RouteHealth

HANGS = 2
"""So many requests, one after another, that are stopped while the server is silent. One may be chance."""
_HANGING = Failure("timeout", "It was sending nothing when its latest requests were stopped.")


class RouteWatch:
    """Sees each request to one model on one server, however that request ends."""

    def __init__(self, name: str, *, is_configured: bool) -> None:
        """A model that is not configured was named by a caller, so a 404 for it is the caller's mistake."""
        self._latest: RouteHealth | None = None
        self._under_way = 0
        self._name = name
        self._is_configured = is_configured
        self._hangs = 0
        self._hung_at = 0.0

    @property
    def health(self) -> RouteHealth | None:
        """None until it has been asked."""
        return self._latest or (RouteHealth(self._name) if self._under_way or self._hangs else None)

    @property
    def _is_answering(self) -> bool:
        return bool(self._latest and not self._latest.failure)

    @contextmanager
    def watching(self, job: CompletionJob, as_told: Callable[[TurnwardError], Failure]) -> Iterator[None]:
        """`as_told` takes our key out of a failure."""
        began = trio.current_time()
        job.heard_at = None
        self._under_way += 1
        try:
            yield
        except TurnwardError as error:
            if error.code == "timeout" and not is_servers_fault(error) and self._is_answering:
                self._note_a_stop(began, job.heard_at)  # The caller chose that deadline.
            else:
                self._note_an_error(as_told(error), job)
            raise
        except trio.Cancelled:
            self._note_a_stop(began, job.heard_at)
            raise
        finally:
            self._under_way -= 1
        self._note(None)

    def _note_an_error(self, failure: Failure, job: CompletionJob) -> None:
        is_misplaced = self._is_configured and failure.status in NO_SUCH_ADDRESS
        if failure.consequences.blame == "server" or failure.code == "timeout" or is_misplaced:
            self._note(failure)
        elif failure.status:
            self._note(failure, refused=True)
        elif job.heard_at is not None:  # We cut the reply ourselves.
            self._note(None)

    def _note_a_stop(self, began: float, heard_at: float | None) -> None:
        now = trio.current_time()
        was_flowing = heard_at is not None and now - heard_at <= heard_at - began
        if was_flowing:
            self._note(None)
        elif began >= self._hung_at:  # Requests that are stopped together count once.
            self._hangs += 1
            self._hung_at = now
            if self._hangs >= HANGS:
                self._latest = RouteHealth(self._name, _HANGING, time.time())

    def _note(self, failure: Failure | None, *, refused: bool = False) -> None:
        self._hangs = 0
        self._latest = RouteHealth(self._name, failure and failure.brief(), time.time(), refused)
