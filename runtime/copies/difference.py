"""The difference between two trees of our own repository: as a patch, as a summary, and by its size."""

from pathlib import Path
from typing import NamedTuple

import trio

from turnward.runtime.copies.git import Git

SHOWN_FILES = 20
_WAS_A_LINK = ":120000 "


def bases_beside(patch: Path) -> Path:
    """A git pack of the changed files as they were. A merge needs them, and they may be in no commit."""
    return patch.with_suffix(".pack")


class Difference(NamedTuple):
    """From one tree to another."""

    git: Git
    before: str
    after: str

    async def write(self, patch: Path) -> None:
        changed = (await self._listing("--diff-filter=a"))[::2]
        old_files = "".join(f"{modes_and_ids.split()[2]}\n" for modes_and_ids in changed)
        bases = await self.git.run("pack-objects", "--quiet", "--stdout", given=old_files.encode())
        await trio.Path(bases_beside(patch)).write_bytes(bases)
        how = ["--patch", "--binary", "--full-index"]
        if any(entry.startswith(_WAS_A_LINK) for entry in changed):
            how.append("--no-renames")  # Or `git apply` would refuse a folder where a renamed link was.
        await trio.Path(patch).write_bytes(await self._printed(*how))

    async def as_text(self) -> str:
        """For a reader, with binary files only named."""
        return (await self._printed("--patch")).decode(errors="replace")

    async def diffstat(self) -> str:
        printed = await self._printed("--stat=100", f"--stat-count={SHOWN_FILES}")
        return printed.decode(errors="replace").rstrip()

    async def paths(self, *how: str) -> list[str]:
        return await self._listing("--name-only", *how)

    async def renames(self) -> dict[str, str]:
        """By each old name, the new one."""
        listed = await self._listing("--name-status", "--find-renames", "--diff-filter=R")
        return dict(zip(listed[1::3], listed[2::3], strict=True))

    async def lines_by_path(self) -> dict[str, int]:
        """How many were added or removed. A binary file counts as one."""
        lines = {}
        for entry in await self._listing("--numstat"):
            added, removed, path = entry.split("\t", 2)
            lines[path] = 1 if added == "-" else int(added) + int(removed)
        return lines

    async def _listing(self, *how: str) -> list[str]:
        return await self.git.listing("diff-tree", "-r", *how, self.before, self.after)

    async def _printed(self, *how: str) -> bytes:
        return await self.git.run("diff-tree", "-r", "--find-renames", *how, self.before, self.after)
