"""One copy of the work tree, and what was changed in it."""

import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import trio

from turnward.protocol.errors import TurnwardError, encodable
from turnward.runtime.copies.git import Git, GitFailed, as_input, files_among, without_gits
from turnward.runtime.copies.patches import bases_beside
from turnward.runtime.copies.protection import Glob, with_its_folders

MOST_BYTES = 256 * 2**20
"""Of the files that one attempt has written. Ignored ones do not count."""
SHOWN_FILES = 20
_WAS_A_LINK = ":120000 "


class Change(NamedTuple):
    """What one attempt did to the files."""

    diffstat: str
    """Empty if it changed nothing."""
    restored: list[str]
    """The protected files that it had changed."""


class _Status(NamedTuple):
    modified: list[str]
    """Deleted ones too."""
    new: list[str]
    ignored: list[str]
    """A folder that is ignored as a whole is one entry, which ends in a slash."""


class WorkCopy:
    """Its change is read from its files, by our own index. So it does not matter what was committed."""

    def __init__(self, root: Path, folder: Path, variables: Mapping[str, str], git: Git, tree: str) -> None:
        self.root = root
        self.folder = folder
        """Where commands start."""
        self.variables = variables
        """Ours, but with none that would lead git out of the copy."""
        self._git = git
        self._start = tree
        self._end = tree
        self._of_the_setup: set[str] = set()

    async def begin_here(self, protected: Sequence[Glob]) -> None:
        """What has been written so far is no part of the change."""
        status = await self._status()
        self._of_the_setup = {path.rstrip("/") for path in (*status.new, *status.ignored)}
        await self._take_in([*status.modified, *_covered(status.new, protected)])
        self._start = await self._git.line("write-tree")

    async def end_here(self, protected: Sequence[Glob], patch: Path) -> Change:
        """Restore what is protected, and write the rest of the change as a patch."""
        status = await self._status()
        new = [*status.new, *await self._added_though_ignored(status.ignored)]
        await self._take_in([*status.modified, *filter(self._is_the_attempts, new)])
        changed = await self._git.listing("diff-index", "--cached", "--name-only", self._start)
        restored = _covered(changed, protected)
        if restored:
            source = f"--source={self._start}"
            paths = ("--pathspec-from-file=-", "--pathspec-file-nul")
            await self._git.run("restore", source, "--staged", "--worktree", *paths, given=as_input(restored))
        hidden = _covered(filter(self._is_the_attempts, status.ignored), protected)
        await trio.to_thread.run_sync(_remove, self.root, hidden)
        self._end = await self._git.line("write-tree")
        await self._write(patch)
        diffstat = await self._differences("--stat=100", f"--stat-count={SHOWN_FILES}")
        return Change(diffstat.decode(errors="replace").rstrip(), [*map(encodable, restored)])

    async def diff(self) -> str:
        """The change for a reader, with binary files only named."""
        return (await self._differences("--patch")).decode(errors="replace")

    async def _differences(self, *how: str) -> bytes:
        return await self._git.run("diff-tree", "-r", "--find-renames", *how, self._start, self._end)

    async def _write(self, patch: Path) -> None:
        changed = await self._git.listing("diff-tree", "-r", "--diff-filter=a", self._start, self._end)
        before = "".join(f"{modes_and_ids.split()[2]}\n" for modes_and_ids in changed[::2])
        bases = await self._git.run("pack-objects", "--quiet", "--stdout", given=before.encode())
        await trio.Path(bases_beside(patch)).write_bytes(bases)
        how = ["--patch", "--binary", "--full-index"]
        if any(entry.startswith(_WAS_A_LINK) for entry in changed[::2]):
            how.append("--no-renames")  # Or `git apply` would refuse a folder where a renamed link was.
        await trio.Path(patch).write_bytes(await self._differences(*how))

    async def _status(self) -> _Status:
        how = ("--porcelain", "--untracked-files=all", "--ignored=matching", "--no-renames")
        status = _Status([], [], [])
        for entry in await self._git.listing("status", *how):
            state = entry[1]
            path = entry[3:]
            if state == "!":
                status.ignored.append(path)
            elif state == "?":
                status.new.extend(await self._files_in(path))
            elif state != " ":
                status.modified.append(path)
        return status

    async def _files_in(self, path: str) -> list[str]:
        """git lists a repository within the copy as one folder. Its files count like any others."""
        if not path.endswith("/"):
            return [path]
        found = await self._git.within(path).listing("ls-files", "--others", "--exclude-standard")
        return [file for one in found for file in await self._files_in(path + one)]

    async def _added_though_ignored(self, ignored: Sequence[str]) -> list[str]:
        if not ignored:
            return []
        its_own = Git(self.root, without_gits(os.environ) | {"GIT_DIR": str(self.root / ".git")})
        try:
            tracked = await its_own.listing("ls-files")
        except GitFailed:  # The attempt has broken its repository, and its files still count.
            return []
        entries = {path.rstrip("/") for path in ignored}
        return [path for path in tracked if not entries.isdisjoint(with_its_folders(path))]

    def _is_the_attempts(self, path: str) -> bool:
        return self._of_the_setup.isdisjoint(with_its_folders(path))

    async def _take_in(self, paths: Sequence[str]) -> None:
        files = await trio.to_thread.run_sync(files_among, self.root, paths)
        size = sum(status.st_size for status in files.values())
        if size > MOST_BYTES:
            largest = max(files, key=lambda path: files[path].st_size)
            limit = f"the limit is {MOST_BYTES >> 20} MiB. The largest is {encodable(largest)}"
            raise TurnwardError("too_large", f"{size >> 20} MiB of files were written, and {limit}.")
        gone = as_input(path for path in paths if path not in files)
        await self._git.run("update-index", "--force-remove", "-z", "--stdin", given=gone)
        await self._git.add(files)


def _covered(paths: Iterable[str], globs: Sequence[Glob]) -> list[str]:
    return [path for path in paths if any(glob.covers(path) for glob in globs)]


def _remove(root: Path, paths: Sequence[str]) -> None:
    for path in paths:
        if path.endswith("/"):
            shutil.rmtree(root / path, ignore_errors=True)
        else:
            (root / path).unlink(missing_ok=True)
