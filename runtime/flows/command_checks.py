"""A check that is a shell command: where it runs, what it is given, and what its ending means."""

import os
import shutil
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import trio

from turnward.actors.selector.answers.blocks import code_in
from turnward.protocol.errors import TurnwardError
from turnward.protocol.settings import CheckSettings
from turnward.runtime.copies.scratch import open_scratch
from turnward.runtime.flows.launch_faults import SHELLS_NAME, why_it_could_not_run
from turnward.runtime.processes.tree import run_tree

FAULT_CHARS = 2_000
MAX_VARIABLE_BYTES = 120_000
"""Linux starts no program that has a variable of over 128 KiB."""


def cannot_run(name: str, why: str) -> TurnwardError:
    return TurnwardError("check_cannot_run", f"The check `{name}` could not be run: {why}")


@dataclass(frozen=True)
class CommandCheck:
    """One of the operator's checks, as one turn runs it."""

    name: str
    table: CheckSettings
    has_own_folder: bool
    environment: Mapping[str, str]
    row: bytes | None
    """The row of a batch that the candidate answers, as JSON."""

    def __post_init__(self) -> None:
        for source in self.table.copy:
            if not os.path.exists(os.path.expanduser(source)):
                raise cannot_run(self.name, f"there is no {source} to copy.")

    async def fault_in(self, text: str) -> str | None:
        """None if the text passes. It raises if the command could not be run."""
        data = (code_in(text) if self.table.input == "code" else text).encode()
        try:
            async with self._prepared(data) as (command, environment, folder):
                shell = ["/bin/sh", "-c", command, SHELLS_NAME]
                done = await run_tree(
                    shell, data, last_bytes=FAULT_CHARS, environment=environment, folder=folder
                )
        except (OSError, ValueError, TurnwardError) as error:
            raise cannot_run(self.name, str(error)[:FAULT_CHARS]) from None
        printed = done.output.decode(errors="replace")
        if why := why_it_could_not_run(self.table, text, done.status, printed):
            raise cannot_run(self.name, why + self._advice(why))
        return f"{printed}\n(exit status {done.status})" if done.status else None

    def _advice(self, why: str) -> str:
        if "ROW" in why or "too long" in why:
            return " Only a batch has a row, and one that is too large for `$ROW` is in the file `$ROW_FILE`."
        return (
            " It runs in a new folder, which has only its `file` and its `copy`."
            if self.has_own_folder
            else ""
        )

    @asynccontextmanager
    async def _prepared(self, data: bytes) -> AsyncIterator[tuple[str, dict[str, str], Path | None]]:
        """The command, its variables and its folder."""
        command = self.table.command
        environment = dict(self.environment)
        folder = None
        async with AsyncExitStack() as stack:
            if self.has_own_folder or self.row is not None:
                scratch = await stack.enter_async_context(open_scratch())
            if self.row is not None:
                environment["ROW_FILE"] = str(scratch / "row.json")
                await trio.Path(environment["ROW_FILE"]).write_bytes(self.row)
                environment.pop("ROW", None)
                if len(self.row) <= MAX_VARIABLE_BYTES:
                    environment["ROW"] = self.row.decode()
                else:  # The shell can still hold it, though it cannot pass it on.
                    command = f'ROW=$(cat "$ROW_FILE"); {command}'
            if self.has_own_folder:
                folder = scratch / "candidate"
                await trio.to_thread.run_sync(self._fill, folder, data)
            yield command, environment, folder

    def _fill(self, folder: Path, data: bytes) -> None:
        """Links are followed, so that nothing which the check writes reaches an original."""
        folder.mkdir()
        for name in self.table.copy:
            source = Path(name).expanduser()
            is_outside = source.is_absolute() or ".." in source.parts
            copy = folder / (source.resolve().name if is_outside else source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            if source.is_dir():
                _copy_folder(source, copy, scratch=folder.parent)
            else:
                _copy_file(source, copy)
        if self.table.file:
            file = folder / self.table.file
            file.parent.mkdir(parents=True, exist_ok=True)
            file.unlink(missing_ok=True)
            file.write_bytes(data)
            file.chmod(0o700)  # The command may run it.


def _copy_folder(source: Path, copy: Path, scratch: Path) -> None:
    def left_out(parent: str, names: list[str]) -> list[str]:
        """Python's compiled files could stand in for the candidate, and TMPDIR may be inside the source."""
        trio.from_thread.check_cancelled()
        ours = [name for name in names if Path(parent, name).resolve() == scratch.parent]
        return ["__pycache__", *ours]

    shutil.copytree(
        source,
        copy,
        ignore=left_out,
        copy_function=_copy_file,
        ignore_dangling_symlinks=True,
        dirs_exist_ok=True,
    )


def _copy_file(source: Path | str, copy: Path | str) -> None:
    trio.from_thread.check_cancelled()
    if os.path.isfile(source):  # Not a pipe, a socket or a device.
        shutil.copy(source, copy)
