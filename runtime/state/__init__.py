"""What outlives a turn: histories, accounts and the ledger's store.

Here is the one error that they all raise.
"""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager

import trio

from turnward.protocol.errors import OperatorError, TurnwardError

log = logging.getLogger("turnward")


class StoreError(OperatorError):
    """A file or the broker cannot be used."""

    def __init__(self, message: str, *, damaged: bool = False) -> None:
        super().__init__("store_failed", message)
        self.damaged = damaged


class StoreHealth:
    """Whether one store works. An outage is logged once as it begins, and once as it ends."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.error: StoreError | None = None
        self.failed_at = -math.inf

    @contextmanager
    def watching(self) -> Iterator[None]:
        """A refusal passes through. Whatever else is raised in the block comes out as a StoreError."""
        try:
            yield
        except StoreError as error:
            self.failed(error)
            raise
        except TurnwardError:
            raise
        except Exception as raised:
            log.exception("a store crashed", extra={"store": self.name})
            crash = StoreError(f"The store of {self.name} crashed: {type(raised).__name__}.")
            self.failed(crash)
            raise crash from None

    def failed(self, error: StoreError) -> None:
        if not self.error:
            log.error("the store failed", extra={"store": self.name, "cause": str(error)})
        self.failed_at = trio.current_time()
        self.error = StoreError(str(error), damaged=error.damaged)  # A copy, which holds no frames.

    def recovered(self) -> None:
        if self.error:
            log.warning("the store is back", extra={"store": self.name})
        self.error = None
