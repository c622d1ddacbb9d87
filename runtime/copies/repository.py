"""The user's repository. It is only ever read."""

import os
import re
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import trio

from turnward.protocol.errors import TurnwardError, encodable
from turnward.runtime.copies.git import Git, GitFailed, files_among, new_git_folder, without_gits
from turnward.runtime.copies.protection import with_its_folders

OLDEST_GIT = (2, 32)
NO_PUSH = "/dev/null/an-attempt-cannot-push"
_SUBMODULE = "160000 "
_STATE = ("index", "sharedindex.*", "MERGE_HEAD", "MERGE_MSG", "CHERRY_PICK_HEAD", "info/sparse-checkout")
_SHARED_STATE = ("shallow", "info/exclude", "info/attributes")
_NOT_CARRIED = re.compile(
    r"core\.(worktree|bare|repositoryformatversion|fsmonitor)"
    r"|(extensions|include|includeif)\..*|remote\..*\.pushurl"
)
_OF_A_REMOTE = re.compile(r"remote\.(.*)\.url")


class ConfigEntry(NamedTuple):
    """One of git's settings. `value` is None for a key that stands alone."""

    key: str
    value: str | None


@dataclass(frozen=True)
class Repository:
    """A work tree, as it is seen from one of its folders."""

    root: Path
    subfolder: str
    """Where we are in it: empty, or ending in a slash."""
    object_format: str
    _git: Git
    _own_folder: Path
    _shared_folder: Path
    """The same, unless this is a linked work tree."""

    @classmethod
    async def around(cls, folder: Path) -> "Repository":
        here = Git(folder, os.environ)
        _require_a_recent_git(await here.line("version"))
        try:
            root = Path(await here.line("rev-parse", "--show-toplevel"))
        except GitFailed as error:
            raise _refusal(f"Attempts need a git repository, and {folder} is not in one. {error}") from None
        own_folder = Path(await here.line("rev-parse", "--absolute-git-dir"))
        return cls(
            root,
            await here.line("rev-parse", "--show-prefix"),
            await here.line("rev-parse", "--show-object-format"),
            Git(root, {**os.environ, "GIT_DIR": str(own_folder), "GIT_WORK_TREE": str(root)}),
            own_folder,
            Path(await here.line("rev-parse", "--path-format=absolute", "--git-common-dir")),
        )

    @property
    def objects(self) -> Path:
        return self._shared_folder / "objects"

    async def files(self, but_for: Sequence[Path]) -> dict[str, os.stat_result]:
        """All that is tracked or not ignored. Raises for what a copy could not hold."""
        staged = await self._git.listing("ls-files", "--stage")
        if submodule := next((entry for entry in staged if entry.startswith(_SUBMODULE)), None):
            name = submodule.partition("\t")[2]
            raise _refusal(f"Attempts cannot copy submodules, and this repository has one: {name}.")
        left_out = {str(path.relative_to(self.root)) for path in but_for if self.root in path.parents}
        untracked = await self._git.listing("ls-files", "--others", "--exclude-standard")
        untracked = [path for path in untracked if left_out.isdisjoint(with_its_folders(path))]
        if nested := next((path for path in untracked if path.endswith("/")), None):
            raise _refusal(
                f"{nested} is a repository of its own, which attempts cannot copy. Have git ignore it."
            )
        tracked = [entry.partition("\t")[2] for entry in staged]
        if await self._ignores_our_folder(tracked):
            raise _refusal(f"git ignores {self.subfolder}, so it would be in no attempt's copy.")
        return await trio.to_thread.run_sync(files_among, self.root, [*tracked, *untracked])

    def files_that_match(self, globs: Sequence[str]) -> dict[str, os.stat_result]:
        """In the top folder and in ours, ignored or not. It reads the disk."""
        folders = (self.root, self.root / self.subfolder)
        found = (
            path.relative_to(self.root) for folder in folders for glob in globs for path in folder.glob(glob)
        )
        return files_among(self.root, [str(path) for path in found if ".git" not in path.parts])

    async def _ignores_our_folder(self, tracked: Sequence[str]) -> bool:
        if not self.subfolder or any(path.startswith(self.subfolder) for path in tracked):
            return False
        return bool(await self._git.line_if_any("check-ignore", f"./{self.subfolder}"))

    async def ignore_as_it_does(self, git_folder: Path) -> None:
        """Give another repository the rules that are not in the work tree."""
        _copy_files(self._shared_folder, git_folder, ["info/exclude"])
        if file := await self._git.line_if_any("config", "--type=path", "core.excludesFile"):
            _add_to(git_folder / "config", [ConfigEntry("core.excludesfile", str(self.root / file))])

    async def copy_git_folder_to(self, git_folder: Path, global_config: Path) -> None:
        """Make a repository with the same history, branches, index and settings, and no way back to this."""
        await new_git_folder(git_folder, self.object_format, borrows_from=self.objects)
        _copy_files(self._own_folder, git_folder, _STATE)
        _copy_files(self._shared_folder, git_folder, _SHARED_STATE)
        refs = await self._git.run("for-each-ref", "--format=%(objectname) %(refname)")
        kept = [line for line in refs.splitlines(keepends=True) if not line.endswith(b" refs/stash\n")]
        (git_folder / "packed-refs").write_bytes(b"".join(kept))
        (git_folder / "HEAD").write_bytes(os.fsencode(f"{await self._head()}\n"))
        _add_to(global_config, await self._config("global"))
        local = await self._config("local", "worktree")
        remotes = [found[1] for entry in local if (found := _OF_A_REMOTE.fullmatch(entry.key))]
        no_pushes = [ConfigEntry(f"remote.{name}.pushurl", NO_PUSH) for name in remotes]
        _add_to(git_folder / "config", [*local, *no_pushes])

    async def _head(self) -> str:
        if branch := await self._git.line_if_any("symbolic-ref", "--quiet", "HEAD"):
            return f"ref: {branch}"
        return await self._git.line("rev-parse", "HEAD")

    async def _config(self, *scopes: str) -> list[ConfigEntry]:
        """With what it includes, since a copy's other path would not meet the conditions for that."""
        listed = await self._git.listing("config", "--list", "--show-scope")
        entries = []
        for scope, setting in zip(listed[::2], listed[1::2], strict=True):
            key, has_a_value, value = setting.partition("\n")
            if scope in scopes and not (_NOT_CARRIED.fullmatch(key) or self._names_our_hooks(key, value)):
                entries.append(ConfigEntry(key, value if has_a_value else None))
        return entries

    def _names_our_hooks(self, key: str, value: str) -> bool:
        """A tool that installs hooks would write there."""
        places = (self.root, self._shared_folder)
        return key == "core.hookspath" and any(map(Path(value).is_relative_to, places))

    async def committed_tree(self) -> str | None:
        return await self._git.line_if_any("rev-parse", "--verify", "--quiet", "HEAD^{tree}")

    async def variables_that_lead_here(self) -> set[str]:
        """Those that a hook, for one, is started with."""
        names = await Git(self.root, without_gits(os.environ)).line("rev-parse", "--local-env-vars")
        return set(names.split()) - {"GIT_CONFIG_COUNT", "GIT_CONFIG_PARAMETERS"}


def _refusal(message: str) -> TurnwardError:
    return TurnwardError("cannot_copy", encodable(message))


def _require_a_recent_git(version: str) -> None:
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_GIT:
        raise _refusal(f"Attempts need git {OLDEST_GIT[0]}.{OLDEST_GIT[1]} or later, and this is {version}.")


def _copy_files(source: Path, target: Path, patterns: Sequence[str]) -> None:
    for pattern in patterns:
        for file in source.glob(pattern):
            shutil.copy2(file, target / file.relative_to(source))


def _add_to(config: Path, entries: Iterable[ConfigEntry]) -> None:
    with config.open("ab") as file:
        for key, value in entries:
            section, _, name = key.rpartition(".")
            section, has_a_part, part = section.partition(".")
            heading = f"[{section} {_quoted(part)}]" if has_a_part else f"[{section}]"
            line = name if value is None else f"{name} = {_quoted(value)}"
            file.write(os.fsencode(f"{heading}\n\t{line}\n"))


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
