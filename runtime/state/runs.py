"""The records of runs: a folder for each, under `runs` in the home.

The process that carries out a run holds a lock in its folder. So a record with no outcome, and no lock, is of
a run whose turnward was killed.
"""

import fcntl
import logging
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from turnward.protocol.runs import FORMAT, RunRecord
from turnward.runtime.state import StoreError

log = logging.getLogger("turnward")

MOST_RUNS = 5_000
"""The oldest go."""
KILLED = (
    "turnward was killed, or its machine stopped. It may have run for up to a minute longer. "
    "Requests that were in flight are not counted."
)
_RECORD = "record.json"
_LOCK = "lock"
_UNREADABLE = (OSError, ValueError, msgspec.DecodeError)


def as_json(record: RunRecord) -> bytes:
    return msgspec.json.format(msgspec.json.encode(record)) + b"\n"


def replace_file(path: Path, data: bytes, mode: int) -> None:
    """A reader finds the old content or the new, whenever we are killed."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW, mode)) as file:
            file.write(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class RunRecords:
    """Its calls wait for the disk."""

    def __init__(self, home: str) -> None:
        self.folder = Path(home).expanduser().absolute() / "runs"
        self._locks: dict[str, BinaryIO] = {}

    def write(self, id: str, data: bytes) -> None:
        """Raises OSError. The first write takes the run's lock, which `release` gives up."""
        folder = self.folder / id
        if not folder.exists():  # Even for a run that has begun, if someone has tidied up.
            self.release(id)
            for level in (self.folder.parent, self.folder, folder):
                level.mkdir(mode=0o700, parents=True, exist_ok=True)
        if id not in self._locks:
            self._locks[id] = (folder / _LOCK).open("wb")
            with suppress(OSError):  # The disk has no locks.
                fcntl.flock(self._locks[id], fcntl.LOCK_EX)
        replace_file(folder / _RECORD, data, 0o600)

    def release(self, id: str) -> None:
        if lock := self._locks.pop(id, None):
            lock.close()

    def newest_first(self) -> list[RunRecord]:
        """Those that have not expired. One that cannot be read is logged, and left as it is."""
        records = [record for record in self._all(report=True) if not _has_expired(record)]
        return sorted(records, key=lambda record: -record.started)

    def sweep(self) -> None:
        records = sorted(self._all(report=False), key=lambda record: -record.started)
        for place, record in enumerate(records):
            if _has_expired(record) or (record.outcome and place >= MOST_RUNS):
                shutil.rmtree(self.folder / record.id, ignore_errors=True)

    def _all(self, *, report: bool) -> list[RunRecord]:
        records = []
        for path in self.folder.glob(f"*/{_RECORD}"):
            try:
                records.append(_read(path))
            except _UNREADABLE as error:
                if report:
                    log.warning("%s cannot be read: %s", path, error)
        return records


class Outlines(NamedTuple):
    """The runs of one home, without their hits and the output of their checks."""

    outlines: list[RunRecord]
    unreadable: int


class RunIndex:
    """For one who reads the records again and again. Its calls wait for the disk."""

    def __init__(self, home: str) -> None:
        self._folder = RunRecords(home).folder
        self._ended: dict[tuple[Path, int], RunRecord] = {}
        """By the file and the time at which it was written. Only these need not be read again."""

    def read(self) -> Outlines:
        found = {}
        unreadable = 0
        for path in self._folder.glob(f"*/{_RECORD}"):
            try:
                version = (path, path.stat().st_mtime_ns)
                found[version] = self._ended.get(version) or _outline_of(_read(path))
            except FileNotFoundError:  # It has just been swept away.
                continue
            except _UNREADABLE:
                unreadable += 1
        self._ended = {version: record for version, record in found.items() if record.outcome}
        return Outlines([record for record in found.values() if not _has_expired(record)], unreadable)

    def whole(self, id: str) -> RunRecord | None:
        if not id.isalnum():
            return None
        try:
            record = _read(self._folder / id / _RECORD)
        except FileNotFoundError:
            return None
        except _UNREADABLE as error:
            raise StoreError(f"The record of that run cannot be read: {error}") from None
        return None if _has_expired(record) else record


def _outline_of(record: RunRecord) -> RunRecord:
    record.hits = []
    of_attempts = [check for attempt in record.attempts for check in (*attempt.setup, *attempt.checks)]
    for check in (*record.checks, *of_attempts):
        check.output = ""
    return record


def _read(path: Path) -> RunRecord:
    is_running = _is_locked(path.with_name(_LOCK))  # First, since the last write comes before the release.
    record = msgspec.json.decode(path.read_bytes(), type=RunRecord)
    if record.format > FORMAT:
        raise ValueError(f"it has format {record.format}, from a newer turnward")
    record.id = path.parent.name
    if not (record.outcome or is_running):
        record.outcome = "cancelled"
        record.reason = KILLED
        for attempt in record.attempts:
            attempt.outcome = attempt.outcome or "cancelled"
            attempt.state = "over"
            attempt.ended = attempt.ended or record.updated
    return record


def _is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False


def _has_expired(record: RunRecord) -> bool:
    return record.outcome is not None and record.kept_until < time.time()
