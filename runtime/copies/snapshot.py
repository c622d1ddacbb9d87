"""The user's files at one moment, from which every copy is made, however late."""

import os
import shutil
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from itertools import count
from pathlib import Path

import trio

from turnward.protocol.errors import TurnwardError, encodable
from turnward.protocol.variables import COPY_VARIABLE, REPOSITORY_VARIABLE
from turnward.runtime.copies.git import OwnRepository
from turnward.runtime.copies.repository import Repository
from turnward.runtime.copies.scratch import open_scratch, removed_afterwards
from turnward.runtime.copies.work_copy import Origin, WorkCopy

_BLOCK = 4_096
_FOR_GIT = 2**20
"""Beside the files, in each copy."""


class TreeSnapshot:
    """It keeps the files in a repository of our own, which borrows those that are committed."""

    def __init__(self, repository: Repository, scratch: Path) -> None:
        self.repository = repository
        self.files: Mapping[str, os.stat_result] = {}
        self._scratch = scratch
        self._numbers = count()

    async def take(self, copies: int, but_for: Sequence[Path], even_if_ignored: Sequence[str]) -> None:
        """Raises unless there is room for so many copies at once."""
        repository = self.repository
        not_ignored = await repository.files([*but_for, self._scratch])
        self.files = not_ignored | await trio.to_thread.run_sync(repository.files_that_match, even_if_ignored)
        _require_room(self._scratch, self.files, copies)
        self._own = await OwnRepository.create(
            self._scratch / "own.git", repository.object_format, borrows_from=repository.objects
        )
        await repository.ignore_as_it_does(self._own.folder)
        git = self._own.on(repository.root, self._scratch / "index")
        await git.add(sorted(self.files))
        committed = await repository.committed_tree() or await git.line("mktree")
        self._origin = Origin(committed, await git.line("write-tree"), self.files.keys() - not_ignored.keys())
        await repository.copy_git_folder_to(self._scratch / "model.git", self._scratch / "gitconfig")
        self._leading_back = await repository.variables_that_lead_here()

    @asynccontextmanager
    async def place_for_a_copy(self) -> AsyncIterator[Path]:
        folder = self._scratch / str(next(self._numbers))
        async with removed_afterwards(folder):
            yield folder

    async def copy_to(self, place: Path) -> WorkCopy:
        try:
            return await self._copy_to(place)
        except OSError as error:
            raise _cannot_copy(error) from None

    async def _copy_to(self, place: Path) -> WorkCopy:
        """The work tree keeps its name, which some tools take for the project's."""
        root = place / "tree" / (self.repository.root.name or "root")
        folder = root / self.repository.subfolder
        folder.mkdir(parents=True)
        shutil.copytree(self._scratch / "model.git", root / ".git")
        shutil.copy(self._scratch / "gitconfig", place)
        git = self._own.on(root, place / "index")
        await git.run("read-tree", "--reset", "-u", self._origin.snapshot)
        variables = {name: value for name, value in os.environ.items() if name not in self._leading_back}
        variables["PWD"] = str(folder)
        variables["GIT_CONFIG_GLOBAL"] = str(place / "gitconfig")
        variables["GIT_CEILING_DIRECTORIES"] = str(place)
        variables[REPOSITORY_VARIABLE] = str(self.repository.root)
        variables[COPY_VARIABLE] = str(root)
        return WorkCopy(root, folder, variables, git, self._origin)


@asynccontextmanager
async def open_snapshot(
    folder: Path, *, copies: int, but_for: Sequence[Path] = (), even_if_ignored: Sequence[str] = ()
) -> AsyncIterator[TreeSnapshot]:
    """Of the work tree that the folder is in, less the untracked files in `but_for`.

    `even_if_ignored` has globs, which are tried in that folder and in the top one. Changes to the ignored
    files that they bring in are left out.
    """
    repository = await Repository.around(folder)
    async with open_scratch() as scratch:
        snapshot = TreeSnapshot(repository, scratch)
        try:
            await snapshot.take(copies, but_for, even_if_ignored)
        except OSError as error:
            raise _cannot_copy(error) from None
        yield snapshot


def _cannot_copy(error: OSError) -> TurnwardError:
    return TurnwardError("cannot_copy", encodable(f"The work tree could not be copied: {error}."))


def _require_room(scratch: Path, files: Mapping[str, os.stat_result], copies: int) -> None:
    one_copy = _FOR_GIT + sum(status.st_size + _BLOCK for status in files.values())
    disk = os.statvfs(scratch)
    free = disk.f_bavail * disk.f_frsize
    advice = "Set TMPDIR to a disk with more room, lower --jobs, or have git ignore what is large."
    if one_copy * copies > free:
        lack = f"need {one_copy * copies / 1e6:,.0f} MB, and {scratch.parent} has {free / 1e6:,.0f} MB free"
    elif disk.f_files and len(files) * copies > disk.f_favail:
        lack = f"have {len(files) * copies:,} files, and {scratch.parent} has room for {disk.f_favail:,}"
    else:
        return
    raise TurnwardError(
        "cannot_copy", f"Too little disk space: {copies} copies of the work tree {lack}. {advice}"
    )
