"""One copy of the work tree, and what was changed in it."""

import os
import re
import shutil
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import trio

from turnward.protocol.errors import TurnwardError, encodable
from turnward.runtime.copies.difference import Difference
from turnward.runtime.copies.git import Git, GitFailed, as_input, files_among, stamp_of, without_gits
from turnward.runtime.copies.protection import Glob, with_its_folders
from turnward.runtime.copies.uncommitted import Fate, UncommittedWork

MOST_BYTES = 256 * 2**20
"""Of the files that one attempt has written. Ignored ones do not count."""
_OF_NO_INTEREST = re.compile(r"cache[^/]*/|\.pyc\Z", re.IGNORECASE)


class Origin(NamedTuple):
    """Two trees of the user's."""

    committed: str
    snapshot: str
    ignored: Collection[str]
    """Files that are in the snapshot though git ignores them."""


class Change(NamedTuple):
    """What one attempt did to the files."""

    difference: Difference
    restored: list[str]
    """Protected files that it had changed."""
    left_out: list[str]
    """What it wrote that is ignored, or was made by the set-up."""
    uncommitted: Fate


class _Status(NamedTuple):
    modified: list[str]
    """Deleted ones too."""
    new: list[str]
    ignored: list[str]
    """A folder that is ignored as a whole is one entry, which ends in a slash."""


class WorkCopy:
    """Its change is read from its files, by our own index. So it does not matter what was committed."""

    def __init__(
        self, root: Path, folder: Path, variables: Mapping[str, str], git: Git, origin: Origin
    ) -> None:
        self.root = root
        self.folder = folder
        """Where commands start."""
        self.variables = variables
        """Ours, but with none that would lead git out of the copy."""
        self._git = git
        self._attempts_git = Git(root, without_gits(os.environ) | {"GIT_DIR": str(root / ".git")})
        self._origin = origin
        self._start = origin.snapshot
        self._of_the_setup: set[str] = set()
        self._setups_files: Mapping[str, os.stat_result] = {}

    async def begin_here(self, protected: Sequence[Glob]) -> None:
        """What has been written so far is no part of the change."""
        status = await self._status()
        ignored = await trio.to_thread.run_sync(_within_reach, self.root, status.ignored, protected)
        self._of_the_setup = {path.rstrip("/") for path in (*status.new, *status.ignored, *ignored)}
        self._setups_files = await trio.to_thread.run_sync(files_among, self.root, [*status.new, *ignored])
        await self._take_in([*status.modified, *_covered(self._setups_files, protected)])
        self._start = await self._git.line("write-tree")

    async def end_here(self, protected: Sequence[Glob]) -> Change:
        """Restore what is protected. The rest is the change."""
        status = await self._status()
        forced = await self._added_though_ignored(status.ignored)
        written = [*status.modified, *filter(self._is_the_attempts, [*status.new, *forced])]
        _require_a_patchs_size(await trio.to_thread.run_sync(files_among, self.root, written))
        await self._take_in(written)
        restored = await self._restore(protected, status)
        ignored_edits = [path for path in status.modified if path in self._origin.ignored]
        await self._take_from(self._start, [path for path in ignored_edits if path not in restored])
        end = await self._git.line("write-tree")
        uncommitted = await self._fate_of_uncommitted_work(end)
        start = await self._start_without(uncommitted.stashed)
        left_out = await trio.to_thread.run_sync(self._left_out, status, forced)
        return Change(Difference(self._git, start, end), restored, left_out, uncommitted)

    async def _restore(self, protected: Sequence[Glob], status: _Status) -> list[str]:
        changed = await self._git.listing("diff-index", "--cached", "--name-only", self._start)
        restored = _covered(changed, protected)
        await self._take_from(self._start, restored, "--worktree")
        unseen = [path for path in status.ignored if path.rstrip("/") not in self._of_the_setup]
        await trio.to_thread.run_sync(_remove, self.root, _covered(unseen, protected))
        return restored

    async def _fate_of_uncommitted_work(self, end: str) -> Fate:
        uncommitted = set(await Difference(self._git, self._origin.committed, self._origin.snapshot).paths())
        change = Difference(self._git, self._start, end)
        touched = uncommitted.intersection(await change.paths())
        if not touched:
            return Fate([], [])
        since_the_commit = Difference(self._git, self._origin.committed, end)
        renames = await change.renames()
        return UncommittedWork(
            paths=touched,
            lines_from_the_users=await change.lines_by_path(),
            lines_from_the_commit=await since_the_commit.lines_by_path(),
            still_there=set(await since_the_commit.paths("--diff-filter=A")),
            moved={old for old, new in renames.items() if new not in uncommitted},
            in_a_stash=await self._stashed(),
        ).fate()

    async def _start_without(self, stashed: Sequence[str]) -> str:
        """The attempt worked on these files as they were committed, so its change is taken from there."""
        if not stashed:
            return self._start
        await self._git.run("read-tree", self._start)
        await self._take_from(self._origin.committed, stashed)
        return await self._git.line("write-tree")

    async def _take_from(self, tree: str, paths: Sequence[str], *also: str) -> None:
        if paths:
            given = ("--pathspec-from-file=-", "--pathspec-file-nul")
            await self._git.run(
                "restore", f"--source={tree}", "--staged", *also, *given, given=as_input(paths)
            )

    async def _stashed(self) -> set[str]:
        paths: set[str] = set()
        with suppress(GitFailed):  # The attempt has broken its repository, and its files still count.
            for stash in (await self._attempts_git.line("stash", "list", "--format=%H")).split():
                how = ("--include-untracked", "--name-only", "--no-renames", "-z")
                listed = await self._attempts_git.run("stash", "show", *how, stash)
                paths.update(os.fsdecode(listed).split("\0"))
        return paths

    async def _added_though_ignored(self, ignored: Sequence[str]) -> list[str]:
        entries = {path.rstrip("/") for path in ignored}
        with suppress(GitFailed):
            tracked = await self._attempts_git.listing("ls-files") if ignored else []
            return [path for path in tracked if not entries.isdisjoint(with_its_folders(path))]
        return []

    def _left_out(self, status: _Status, forced: Sequence[str]) -> list[str]:
        of_the_setup = [path for path in (*status.new, *status.ignored) if path in self._setups_files]
        now = files_among(self.root, of_the_setup)
        edited = [path for path in now if stamp_of(now[path]) != stamp_of(self._setups_files[path])]
        edited += [path for path in status.modified if path in self._origin.ignored]
        ignored = [path for path in status.ignored if self._is_the_attempts(path) and path not in forced]
        ignored = [path for path in ignored if os.path.lexists(self.root / path)]
        return [path for path in (*edited, *ignored) if not _OF_NO_INTEREST.search(path)]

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
        """git lists an inner repository as one folder. Its files count, unless it is a linked work tree."""
        if not path.endswith("/"):
            return [path]
        link = trio.Path(self.root, path, ".git")
        if await link.is_file() and b"/worktrees/" in await link.read_bytes():
            return []
        found = await self._git.within(path).listing("ls-files", "--others", "--exclude-standard")
        return [file for one in found for file in await self._files_in(path + one)]

    def _is_the_attempts(self, path: str) -> bool:
        return self._of_the_setup.isdisjoint(with_its_folders(path))

    async def _take_in(self, paths: Sequence[str]) -> None:
        files = await trio.to_thread.run_sync(files_among, self.root, paths)
        gone = as_input(path for path in paths if path not in files)
        await self._git.run("update-index", "--force-remove", "-z", "--stdin", given=gone)
        await self._git.add(files)


def _require_a_patchs_size(files: Mapping[str, os.stat_result]) -> None:
    size = sum(status.st_size for status in files.values())
    if size > MOST_BYTES:
        largest = max(files, key=lambda path: files[path].st_size)
        limit = f"the limit is {MOST_BYTES >> 20} MiB. The largest is {encodable(largest)}"
        raise TurnwardError("too_large", f"{size >> 20} MiB of files were written, and {limit}.")


def _covered(paths: Iterable[str], globs: Sequence[Glob]) -> list[str]:
    return [path for path in paths if any(glob.covers(path) for glob in globs)]


def _within_reach(root: Path, ignored: Sequence[str], globs: Sequence[Glob]) -> list[str]:
    """An ignored folder is looked into only if a glob names it, or `*.py` would cover all of a `.venv`."""
    files = [path for path in ignored if not path.endswith("/")]
    for folder in (path for path in ignored if path.endswith("/")):
        if any(glob.covers(folder) or glob.leads_into(folder) for glob in globs):
            files += [str(file.relative_to(root)) for file in (root / folder).rglob("*")]
    return files


def _remove(root: Path, paths: Sequence[str]) -> None:
    for path in paths:
        if path.endswith("/"):
            shutil.rmtree(root / path, ignore_errors=True)
        else:
            (root / path).unlink(missing_ok=True)
