"""What `eval` has paid for and keeps in its output: samples, and the verifier's rulings on them."""

import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, field

from turnward.protocol.errors import Failure
from turnward.protocol.results import Grading, Spend
from turnward.protocol.settings import Settings
from turnward.runtime.doors.cli.shell import warn
from turnward.runtime.settings.sources import default_home


class Sample(Struct, kw_only=True):
    """One reply to a question. Its marks are made again by each run, which costs no tokens."""

    model: str | None
    text: str
    answer: str | None = None
    right: bool | None = None
    passed: bool | None = None
    """Whether it passed the checks that `ask` would run."""
    fault: str = ""
    """What a check that it failed said, of either kind."""
    score: float | None = None
    cut: bool = False
    """The output limit cut it."""
    lost: str | None = None
    """Why there is no reply, as when it looped."""
    spend: Spend = field(default_factory=Spend)
    seconds: float = 0
    terms: str


class Ruling(Struct, kw_only=True):
    """What the verifier said of one sample, or of several."""

    index: int
    score: float | None
    grading: Grading
    error: Failure | None = None
    failed_calls: int = 0
    spend: Spend = field(default_factory=Spend)
    """With the judgements that came from the cache counted as if they had been bought."""
    seconds: float = 0

    @property
    def is_whole(self) -> bool:
        """One that is not is bought again by the next run."""
        return self.grading != "none" and not self.failed_calls


class Kept(Struct, kw_only=True):
    """The part of a row of the output that a later run reads."""

    samples: list[Sample] = []
    unused: list[Sample] = []
    """Those of other settings, or beyond this run's `-n`."""
    rulings: dict[str, Ruling] = {}
    """By a digest of the samples and of the verifier's terms."""


def new_output_file(settings: Settings) -> Path | None:
    """Where samples are kept if no `--output` is given. Files there last as long as records do."""
    folder = Path(settings.home or default_home()).expanduser() / "evals"
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        descriptor, name = tempfile.mkstemp(".jsonl", time.strftime("%Y%m%d-%H%M%S-"), folder)
    except OSError as error:
        warn(f"no sample will be kept without --output. Cannot write {folder}: {error.strerror}.")
        return None
    os.close(descriptor)
    for old in folder.glob("*.jsonl"):
        with suppress(OSError):
            if old.stat().st_mtime < time.time() - settings.records_ttl_s and old != Path(name):
                old.unlink()
    return Path(name)
