"""Lets one task at a time do something in the working folder, of all this user's processes."""

import fcntl
import hashlib
import logging
import os
import tempfile
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from weakref import WeakValueDictionary

import trio

from turnward.actors.kernel.tasks import one_per_run

log = logging.getLogger("turnward")

POLL_SECONDS = 0.02
_queues = one_per_run("queues", WeakValueDictionary[Hashable, trio.StrictFIFOLock])


def queue_for(key: Hashable) -> trio.StrictFIFOLock:
    """The lock that this process's tasks share for a key."""
    return _queues().setdefault(key, trio.StrictFIFOLock())


@asynccontextmanager
async def alone_in_the_folder(work: str) -> AsyncIterator[None]:
    """The lock is a temporary file, so that the folder gets none. It goes with a process that is killed."""
    async with queue_for(work):
        try:
            identity = f"{os.getuid()} {os.getcwd()} {work}".encode(errors="replace")
            path = Path(tempfile.gettempdir(), f"turnward-{hashlib.sha256(identity).hexdigest()[:24]}.lock")
            while (descriptor := _take(path)) is None:
                await trio.sleep(POLL_SECONDS)
        except OSError as error:
            log.warning("a check cannot wait for those of other processes: %s", error)
            descriptor = None
        try:
            yield
        finally:
            if descriptor is not None:
                _release(path, descriptor)


def _release(path: Path, descriptor: int) -> None:
    with suppress(OSError):
        path.unlink()
    os.close(descriptor)


def _take(path: Path) -> int | None:
    """None if another holds it, or has just removed the file that we opened."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    is_ours = False
    try:
        with suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = os.path.samestat(os.fstat(descriptor), path.stat())
    finally:
        if not is_ours:
            os.close(descriptor)
    return descriptor if is_ours else None
