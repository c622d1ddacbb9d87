"""Which files the globs of `--protect` mean. Pure."""

import os
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from turnward.protocol.errors import TurnwardError


class Glob(NamedTuple):
    """It covers a file that it matches, and all that is in a folder that it matches. `*` also matches `/`."""

    given: str
    base: str
    """The folder of the work tree that `pattern` begins in: empty, or ending in a slash."""
    pattern: str

    @classmethod
    def of(cls, given: str, root: Path, subfolder: str) -> "Glob":
        """It is given as seen from the subfolder."""
        path = os.path.relpath(root / subfolder / given, root)
        if path.split("/")[0] == "..":
            raise TurnwardError("bad_message", f"--protect {given} is outside the repository, {root}.")
        if "/" not in given.rstrip("/") and given.strip("./"):
            return cls(given, subfolder, f"**/{given.rstrip('/')}")
        base = subfolder if path.startswith(subfolder) else ""
        return cls(given, base, "*" if path == "." else path.removeprefix(base))

    def covers(self, path: str) -> bool:
        if not path.startswith(self.base):
            return False
        forms = {self.pattern, self.pattern.replace("**/", "")}  # `**/` may stand for no folder at all.
        candidates = with_its_folders(path.removeprefix(self.base))
        return any(fnmatchcase(candidate, form) for candidate in candidates for form in forms)

    def leads_into(self, folder: str) -> bool:
        return (self.base + self.pattern).startswith(folder)


def with_its_folders(path: str) -> Iterator[str]:
    """`a/b/c`, `a/b` and `a`."""
    path = path.rstrip("/")
    while path:
        yield path
        path = path.rpartition("/")[0]
