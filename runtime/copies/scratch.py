"""Temporary folders that are removed however turnward ends.

Each has a janitor: a shell that removes it when a pipe from turnward closes, as it also does when turnward is
killed. If the janitor dies too, as when the machine stops, a later `sweep` finds the folder unlocked.
"""

import fcntl
import logging
import os
import subprocess
import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

import trio

from turnward.protocol.errors import TurnwardError

log = logging.getLogger("turnward")

PREFIX = "turnward-copies-"
REMOVAL_SECONDS = 120.0
"""After this the janitor goes on alone."""
# Some tools leave folders read-only. After a crash, which sends no line, a process may still be writing.
_JANITOR = """
read tries || tries="1 2 3 4 5 6 7 8 9 10"
for try in $tries; do
    [ $try = 1 ] || sleep 1
    rm -rf "$1" && exit 0
    chmod -R u+rwx "$1"
    rm -rf "$1" && exit 0
done
exit 1
"""


@asynccontextmanager
async def open_scratch() -> AsyncIterator[Path]:
    """A new folder under TMPDIR, which only its owner can read."""
    with ExitStack() as stack:
        folder = _new_folder(stack)
        async with removed_afterwards(folder):
            yield folder


def _new_folder(stack: ExitStack) -> Path:
    try:
        folder = Path(tempfile.mkdtemp(prefix=PREFIX)).resolve()
    except OSError as error:
        raise TurnwardError("cannot_copy", f"No temporary folder can be made. Set TMPDIR. {error}") from None
    with suppress(OSError):  # The disk has no locks, so no sweep gets one either.
        _lock(folder, stack, fcntl.LOCK_EX)
    return folder


@asynccontextmanager
async def removed_afterwards(folder: Path) -> AsyncIterator[None]:
    with trio.CancelScope(shield=True):
        janitor = await trio.lowlevel.open_process(
            ["/bin/sh", "-c", _JANITOR, "turnward-janitor", str(folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,  # What kills our whole group must leave it to tidy up.
        )
    try:
        yield
    finally:
        assert janitor.stdin
        with trio.move_on_after(REMOVAL_SECONDS, shield=True):
            async with janitor.stdin:
                with suppress(trio.BrokenResourceError):  # It has been killed.
                    await janitor.stdin.send_all(b"1\n")
            await janitor.wait()
        if janitor.returncode != 0:
            log.error("%s could not be removed. Please remove it", folder)


async def sweep() -> None:
    """Remove what was left by a turnward of this user's that is gone."""
    for folder in _abandoned():
        async with removed_afterwards(folder):
            log.info("%s was left by a crash, and is being removed", folder)


def _abandoned() -> list[Path]:
    abandoned = []
    with suppress(OSError):  # There is no temporary folder at all.
        for folder in Path(tempfile.gettempdir()).glob(f"{PREFIX}*"):
            with suppress(OSError), ExitStack() as stack:
                is_ours = folder.lstat().st_uid == os.getuid() and not folder.is_symlink()
                if is_ours and any(folder.iterdir()):  # An empty one may be about to be locked.
                    _lock(folder, stack, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    abandoned.append(folder)
    return abandoned


def _lock(folder: Path, stack: ExitStack, how: int) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    stack.callback(os.close, descriptor)
    fcntl.flock(descriptor, how)
