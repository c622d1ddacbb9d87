"""Calls the `git` program, on someone's repository or on one of our own that takes files byte for byte."""

import os
import stat
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import trio

from turnward.protocol.errors import TurnwardError, encodable

_RUNS_NOTHING = ("-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor=false")
_AS_THEY_ARE = "* -text -crlf -filter -ident !eol !working-tree-encoding !diff !merge\n"
"""These attributes win over the project's own, so no line ending is changed and no filter runs."""
_OUR_CONFIG = """
[core]
    looseCompression = 1
    protectNTFS = false
    quotePath = false
[apply]
    whitespace = nowarn
[checkout]
    workers = 0
"""
_SHOWN_CHARS = 1_000


class GitFailed(TurnwardError):
    """git could not start, or exited with an error."""


@dataclass(frozen=True)
class Git:
    """git, in one folder and with these variables."""

    folder: Path
    variables: Mapping[str, str]

    async def run(self, *words: str, given: bytes = b"") -> bytes:
        try:
            done = await trio.run_process(
                ["git", *_RUNS_NOTHING, *words],
                stdin=given,
                capture_stdout=True,
                capture_stderr=True,
                check=False,
                cwd=self.folder,
                env={**self.variables, "GIT_OPTIONAL_LOCKS": "0"},
                start_new_session=True,  # Ctrl-C is for us to deal with.
            )
        except OSError as error:
            raise GitFailed("cannot_copy", encodable(f"git could not start: {error}.")) from None
        if done.returncode:
            said = done.stderr.decode(errors="replace").strip()[-_SHOWN_CHARS:]
            raise GitFailed("cannot_copy", f"git {words[0]} failed: {said}")
        return done.stdout

    async def line(self, *words: str) -> str:
        return os.fsdecode(await self.run(*words)).removesuffix("\n")

    async def line_if_any(self, *words: str) -> str | None:
        """For a question that git answers with a failure when there is no such thing."""
        try:
            return await self.line(*words)
        except GitFailed:
            return None

    async def listing(self, command: str, *words: str) -> list[str]:
        return os.fsdecode(await self.run(command, "-z", *words)).split("\0")[:-1]

    def within(self, folder: str) -> "Git":
        """With that folder as its work tree, and an empty index."""
        work_tree = self.folder / folder
        moved = {"GIT_WORK_TREE": str(work_tree), "GIT_INDEX_FILE": f"{self.variables['GIT_DIR']}/no-index"}
        return Git(work_tree, {**self.variables, **moved})

    async def add(self, paths: Iterable[str]) -> None:
        """Put these files into the index, ignored or not. One that has just gone is left out."""
        await self.run(
            "update-index", "--add", "--remove", "--replace", "-z", "--stdin", given=as_input(paths)
        )


def as_input(paths: Iterable[str]) -> bytes:
    return os.fsencode("".join(f"{path}\0" for path in paths))


def without_gits(environment: Mapping[str, str]) -> dict[str, str]:
    """With none of git's variables, but the one by which it finds its own parts."""
    return {
        name: value
        for name, value in environment.items()
        if name == "GIT_EXEC_PATH" or not name.startswith("GIT_")
    }


async def new_git_folder(folder: Path, object_format: str, *, borrows_from: Path | None = None) -> None:
    """An empty repository. It reads the objects in `borrows_from`, and never writes there."""
    variables = without_gits(os.environ) | {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    git = Git(folder.parent, variables | {"GIT_DIR": str(folder)})
    await git.run("init", "--quiet", "--template=", f"--object-format={object_format}")
    await git.run("config", "core.bare", "false")
    (folder / "info").mkdir()
    if borrows_from:
        (folder / "objects/info/alternates").write_bytes(os.fsencode(f"{borrows_from}\n"))


@dataclass(frozen=True)
class OwnRepository:
    """A repository that only turnward uses, with no settings of the user's or of an attempt's."""

    folder: Path

    @classmethod
    async def create(
        cls, folder: Path, object_format: str, *, borrows_from: Path | None = None
    ) -> "OwnRepository":
        await new_git_folder(folder, object_format, borrows_from=borrows_from)
        (folder / "info/attributes").write_text(_AS_THEY_ARE)
        (folder / "config").write_text((folder / "config").read_text() + _OUR_CONFIG)
        return cls(folder)

    def on(self, work_tree: Path, index: Path) -> Git:
        ours = {
            "GIT_DIR": str(self.folder),
            "GIT_WORK_TREE": str(work_tree),
            "GIT_INDEX_FILE": str(index),
            "GIT_LITERAL_PATHSPECS": "1",
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_CONFIG_NOSYSTEM": "1",
        }
        return Git(work_tree, without_gits(os.environ) | ours)


def files_among(root: Path, paths: Iterable[str]) -> dict[str, os.stat_result]:
    """Those that git can hold: files and links that exist, and are not reached through a link."""

    @cache
    def is_a_real_folder(folder: str) -> bool:
        if not folder:
            return True
        return is_a_real_folder(folder.rpartition("/")[0]) and not os.path.islink(f"{root}/{folder}")

    files = {}
    for path in paths:
        try:
            status = os.lstat(f"{root}/{path}")
        except (FileNotFoundError, NotADirectoryError):
            continue
        is_a_file = stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)
        if is_a_file and is_a_real_folder(path.rpartition("/")[0]):
            files[path] = status
    return files


def stamp_of(status: os.stat_result | None) -> tuple[int, int, int] | None:
    """It changes when the file does."""
    return status and (status.st_ino, status.st_size, status.st_ctime_ns)
