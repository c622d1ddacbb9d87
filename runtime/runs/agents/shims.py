"""Shims: programs of a known agent's name, first on the command's PATH, that point the real one at us.

So an agent is guarded even if a script or another agent starts it. A shim decides as the agent starts, from
that start's own arguments, variables and settings. Until then nobody can know where its key is meant to go.
"""

import os
import re
import shlex
import shutil
import signal
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from turnward.runtime.runs.agents import AGENTS
from turnward.runtime.runs.agents.base import Invocation
from turnward.runtime.runs.ways import CannotGuard, Ways

CANNOT_RUN = 126
_BYPASSES = "bypasses"
_FITS_A_FIRST_LINE = re.compile(r"[!-~]{1,120}")
_INSTALLED_IN = str(Path(__file__).parents[__name__.count(".")])


def path_with_shims(ways: Ways, environment: Mapping[str, str], *, must_guard: bool) -> str:
    """Write a shim for each agent that is installed. With `must_guard`, one runs guarded or not at all."""
    path = environment.get("PATH", os.defpath)
    installed = [name for name in AGENTS if shutil.which(name, path=path)]
    if not installed:
        return path
    folder = ways.folder / "bin"
    folder.mkdir()
    for name in installed:
        script = (
            f"import sys; sys.path.append({_INSTALLED_IN!r}); "
            f"from {__name__} import main; "
            f"main({name!r}, {ways.root!r}, {str(ways.folder)!r}, {ways.to_our_server}, {must_guard})"
        )
        (folder / name).write_text(_as_a_program(script))
        (folder / name).chmod(0o700)
    return f"{folder}{os.pathsep}{path}"


def _as_a_program(script: str) -> str:
    """By way of a shell only if it must be, since some shells drop variables with names such as `A-B`."""
    if _FITS_A_FIRST_LINE.fullmatch(sys.executable):
        return f"#!{sys.executable} -IS\n{script}\n"
    return f'#!/bin/sh\nexec {shlex.join([sys.executable, "-ISc", script])} "$@"\n'


def bypass(name: str, error: Exception) -> str:
    return f"{AGENTS[name].title} cannot be guarded or counted: {error}."


def note_a_bypass(ways: Ways, words: str) -> bool:
    """False if it has been noted before."""
    if words in bypasses(ways):
        return False
    with (ways.folder / _BYPASSES).open("a", errors="replace") as file:
        print(words, file=file)
    return True


def bypasses(ways: Ways) -> list[str]:
    """What has been said of the agents that could not be guarded."""
    try:
        return (ways.folder / _BYPASSES).read_text(errors="replace").splitlines()
    except OSError:
        return []


def main(name: str, root: str, folder: str, to_our_server: bool, must_guard: bool) -> None:
    ways = Ways(root, Path(folder), to_our_server)
    arguments = sys.argv[1:]
    try:
        arguments = AGENTS[name].redirect(Invocation(arguments, os.environ), ways).arguments
    except (CannotGuard, OSError) as error:
        _report(ways, bypass(name, error), must_guard)
    program = shutil.which(name, path=_path_after(ways.folder / "bin"))
    if not program:
        sys.exit(f"turnward: {name} is no longer on the PATH.")
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    with suppress(OSError):  # A shell runs a script that has no first line, or says why it cannot.
        os.execv(program, [program, *arguments])
    os.execv("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", program, *arguments])


def _report(ways: Ways, words: str, must_guard: bool) -> None:
    try:
        is_news = note_a_bypass(ways, words)
    except OSError:  # A sandbox keeps us from the run's folder.
        is_news = True
    if must_guard:
        print(f"turnward: {words} It is not started, since the run has a limit.", file=sys.stderr)
        sys.exit(CANNOT_RUN)
    if is_news:
        print(f"turnward: {words}", file=sys.stderr)


def _path_after(own: Path) -> str:
    """Only what follows, or the shims of two runs, one inside the other, would call each other for ever."""
    folders = os.get_exec_path()
    places = [place for place, folder in enumerate(folders) if Path(folder) == own]
    later = folders[places[0] :] if places else folders
    return os.pathsep.join(folder for folder in later if Path(folder) != own)
