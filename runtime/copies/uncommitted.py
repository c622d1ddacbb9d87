"""What an attempt has done to the work that the user had not committed. Pure."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

_THE_SAME = -1
"""Nearer than any difference, even one of no lines."""


class Fate(NamedTuple):
    """Files whose uncommitted work is missing from the copy."""

    stashed: list[str]
    """The attempt put it aside, and so the user keeps it."""
    undone: list[str]
    """The attempt removed it. That may be the very fix, so it is part of the change."""


class UncommittedWork(NamedTuple):
    """The user's uncommitted files that an attempt has changed, and how it left them."""

    paths: Collection[str]
    lines_from_the_users: Mapping[str, int]
    lines_from_the_commit: Mapping[str, int]
    still_there: Collection[str]
    """Those that are in no commit, and exist in the copy."""
    moved: Collection[str]
    in_a_stash: Collection[str]

    def fate(self) -> Fate:
        """A stash that was applied is still listed, so only the files can tell. In doubt the work is kept."""
        fate = Fate([], [])
        for path in sorted(self.paths):
            from_the_users = self.lines_from_the_users[path]
            from_the_commit = self.lines_from_the_commit.get(path, _THE_SAME)
            is_back = path in self.still_there or from_the_users < from_the_commit
            if path in self.moved:
                continue
            if path in self.in_a_stash and not is_back:
                fate.stashed.append(path)
            elif from_the_commit < from_the_users:
                fate.undone.append(path)
        return fate
