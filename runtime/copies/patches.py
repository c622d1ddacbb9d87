"""Puts a patch into the user's folder: all of it, merged with what has changed there, or none of it."""

import os
import secrets
import shutil
import stat
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

import trio

from turnward.protocol.errors import TurnwardError, encodable
from turnward.protocol.runs import first_few
from turnward.runtime.copies.difference import bases_beside
from turnward.runtime.copies.git import Git, GitFailed, OwnRepository, as_input, files_among, stamp_of
from turnward.runtime.copies.protection import with_its_folders
from turnward.runtime.copies.repository import Repository
from turnward.runtime.copies.scratch import open_scratch

_WHY_THEY_DIFFER = "are not as the attempt found them, by a later edit, an ignored file or --setup"
_EXECUTABLE = 0o111
Files = Mapping[str, os.stat_result]


class _HalfDone(Exception):
    """The disk failed between two files."""


async def apply(patch: Path, root: Path) -> None:
    """Raises `not_applied`, with the reason and the state of the folder."""
    try:
        if (await trio.Path(patch).stat()).st_size:
            async with open_scratch() as scratch:
                await _apply(patch, root, scratch)
    except _HalfDone as error:
        message = f"Only a part of it was applied, and each file is whole: {error}."
        raise TurnwardError("not_applied", encodable(message)) from None
    except (OSError, TurnwardError) as error:
        message = f"{str(error).rstrip('.')}. Nothing was touched."
        raise TurnwardError("not_applied", encodable(message)) from None


async def _apply(patch: Path, root: Path, scratch: Path) -> None:
    """The merge is made in an index of our own. The user's index and git settings have no part in it."""
    repository = await Repository.around(root)
    if repository.root != root:
        raise _misfit(f"{root} is no longer the top folder of a repository")
    own = await OwnRepository.create(scratch / "own.git", repository.object_format)
    git = own.on(root, scratch / "index")
    await git.run("unpack-objects", "-q", given=await trio.Path(bases_beside(patch)).read_bytes())
    paths = await _paths_in(patch, git)
    found = await trio.to_thread.run_sync(files_among, root, paths)
    await git.add(found)
    before = await git.line("write-tree")
    await _merge(patch, git)
    changes = ("diff-index", "--cached", "--name-only", before)
    removed = await git.listing(*changes, "--diff-filter=D")
    written = await git.listing(*changes, "--diff-filter=d")
    merged = scratch / "merged"
    merged.mkdir()
    await own.on(merged, scratch / "index").run("checkout-index", "-z", "--stdin", given=as_input(written))
    await trio.to_thread.run_sync(_FileReplacement(root, merged, found, set(removed), written).make)


async def _paths_in(patch: Path, git: Git) -> set[str]:
    """A renamed file is listed by its new name only, so the patch is read in both directions."""
    forwards = await git.listing("apply", "--numstat", str(patch))
    backwards = await git.listing("apply", "--numstat", "--reverse", str(patch))
    return {entry.split("\t", 2)[2] for entry in (*forwards, *backwards)}


async def _merge(patch: Path, git: Git) -> None:
    try:
        await git.run("apply", "--cached", "--3way", str(patch))
    except GitFailed as error:
        stages = await git.listing("ls-files", "--unmerged")
        unmerged = sorted({entry.partition("\t")[2] for entry in stages})
        if unmerged:
            raise _misfit(f"The same lines of {first_few(unmerged)} {_WHY_THEY_DIFFER}") from None
        errors = [line.partition("error: ")[2] for line in str(error).splitlines() if "error: " in line]
        raise _misfit(f"Its files {_WHY_THEY_DIFFER} ({errors[-1] if errors else error})") from None


def _misfit(why: str) -> TurnwardError:
    return TurnwardError("not_applied", why)


class _FileReplacement:
    """All that can fail is done first, to drafts beside the files. Then each draft takes its file's place.

    `git apply` would remove every file before it wrote the first, and a full disk would then lose them.
    """

    def __init__(
        self, root: Path, merged: Path, found: Files, removed: Collection[str], written: Collection[str]
    ) -> None:
        self._root = root
        self._merged = merged
        self._found = found
        self._removed = removed
        self._written = written
        self._drafts: dict[str, Path] = {}

    def make(self) -> None:
        try:
            for path in self._written:
                self._draft(path)
            for path in self._removed:
                if not os.access((self._root / path).parent, os.W_OK):
                    raise _misfit(f"{path} cannot be removed, since its folder is read-only")
            self._require_no_newer_edit()
            self._replace_all()
        finally:
            for draft in self._drafts.values():
                draft.unlink(missing_ok=True)

    def _draft(self, path: str) -> None:
        target = self._root / path
        if _is_a_folder(target):
            inside = (str(one.relative_to(self._root)) for one in target.rglob("*") if not _is_a_folder(one))
            if any(one not in self._removed for one in inside):
                raise _misfit(f"{path} is a folder that has other files in it")
        draft = self._nearest_folder(path) / f".turnward-{secrets.token_hex(6)}"
        self._drafts[path] = draft
        shutil.copy(self._merged / path, draft, follow_symlinks=False)
        earlier = self._found.get(path)
        if earlier and stat.S_ISREG(earlier.st_mode) and not draft.is_symlink():
            draft.chmod(_mode_for(earlier.st_mode, draft.stat().st_mode))

    def _nearest_folder(self, path: str) -> Path:
        """The deepest of the file's folders that exists."""
        nearest = self._root
        for folder in reversed([*with_its_folders(path)][1:]):
            if not _is_a_folder(self._root / folder):
                if os.path.lexists(self._root / folder) and folder not in self._removed:
                    raise _misfit(f"{folder} is in the way of {path}")
                break
            nearest = self._root / folder
        return nearest

    def _require_no_newer_edit(self) -> None:
        paths = [*self._removed, *self._written]
        now = files_among(self._root, paths)
        if edited := [path for path in paths if stamp_of(now.get(path)) != stamp_of(self._found.get(path))]:
            raise _misfit(f"{first_few(edited)} changed while the patch was being merged")

    def _replace_all(self) -> None:
        try:
            for path in self._removed:
                (self._root / path).unlink()
            for path, draft in self._drafts.items():
                target = self._root / path
                if _is_a_folder(target):
                    shutil.rmtree(target)  # Only folders are left in it.
                target.parent.mkdir(parents=True, exist_ok=True)
                draft.replace(target)
        except OSError as error:
            raise _HalfDone(error) from None
        for path in self._removed:
            self._prune_above(path)

    def _prune_above(self, path: str) -> None:
        with suppress(OSError):  # The first that is not empty ends it.
            for folder in [*with_its_folders(path)][1:]:
                if self._root / folder != Path.cwd():
                    (self._root / folder).rmdir()


def _is_a_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _mode_for(earlier: int, merged: int) -> int:
    """git knows only whether a file can be run. Who may read it stays as it was."""
    if bool(earlier & stat.S_IXUSR) == bool(merged & stat.S_IXUSR):
        return stat.S_IMODE(earlier)
    for_those_who_may_read = (earlier & 0o444) >> 2
    if merged & stat.S_IXUSR:
        return stat.S_IMODE(earlier) | for_those_who_may_read
    return stat.S_IMODE(earlier) & ~_EXECUTABLE
