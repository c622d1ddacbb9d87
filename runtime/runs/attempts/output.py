"""Keeps what an attempt prints in two files beside the run's record, without the keys that we know of."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path

import trio

from turnward.actors.kernel.tasks import background
from turnward.protocol.runs import AttemptRecord
from turnward.runtime.runs.attempts.streams import MOST_OUTPUT_BYTES, Printed
from turnward.runtime.runs.recorder import DISK_SECONDS
from turnward.runtime.state.runs import replace_file

PAUSE_SECONDS = 2.0
"""And as long again for each MiB, since the keys are looked for in the event loop."""


class KeptOutput:
    """Each file is written whole, since a key may come in two pieces. In memory the output is as it was."""

    def __init__(
        self, folder: Path, record: AttemptRecord, safe: Callable[[str], str], warn: Callable[[str], None]
    ) -> None:
        self.stdout = Printed()
        self.stderr = Printed()
        self._folder = folder
        self._record = record
        self._safe = safe
        self._warn = warn
        self._written: dict[str, int] = {}
        self._thread = trio.CapacityLimiter(1)

    @asynccontextmanager
    async def kept_current(self) -> AsyncIterator[None]:
        await trio.Path(self._folder).mkdir(parents=True, exist_ok=True)
        self._record.stdout = str(self._folder / "stdout")
        self._record.stderr = str(self._folder / "stderr")
        try:
            async with background() as nursery:
                nursery.start_soon(self._keep_writing)
                yield
        finally:
            with trio.move_on_after(DISK_SECONDS, shield=True) as limit:
                await self._write()
            if limit.cancelled_caught:
                self._warn(
                    f"The end of its output could not be kept: the write took over {DISK_SECONDS:g} s."
                )

    def let_go(self) -> None:
        self.stdout.data.clear()
        self.stderr.data.clear()

    async def _keep_writing(self) -> None:
        while True:
            await self._write()
            mebibytes = (len(self.stdout.data) + len(self.stderr.data)) >> 20
            await trio.sleep(PAUSE_SECONDS * (1 + mebibytes))

    async def _write(self) -> None:
        for name, printed in {"stdout": self.stdout, "stderr": self.stderr}.items():
            total = printed.total
            if self._written.get(name) == total:
                continue
            if printed.is_cut:
                self._warn(f"Only the last {MOST_OUTPUT_BYTES >> 20} MiB of its {name} are kept.")
            data = printed.text(self._safe).encode()
            try:
                await trio.to_thread.run_sync(
                    replace_file,
                    self._folder / name,
                    data,
                    0o600,
                    limiter=self._thread,
                    abandon_on_cancel=True,
                )
            except OSError as error:
                self._warn(f"Its {name} could not be kept: {error.strerror}.")
            else:
                self._written[name] = total
