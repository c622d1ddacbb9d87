"""Looks for what would make attempts mislead: ways back to the user's folder, and idle globs."""

import os
import re
import shutil
import stat
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from turnward.runtime.runs.attempts.context import AttemptContext

_OWN_ENVIRONMENT = (
    "Give each copy an environment of its own, as with --setup 'uv sync' --check 'uv run pytest', or put the "
    "copy first, as with --check 'PYTHONPATH=src:. pytest'. Do not install from --setup into a shared one."
)
_EDITABLE_MARKS = ("*.pth", "__editable__*.py", "_editable_impl_*.py", "*.egg-link")
_SEARCH_PATHS = ("PYTHONPATH", "NODE_PATH")


def hazards_of(context: AttemptContext) -> Iterator[str]:
    """It reads the disk."""
    root = context.snapshot.repository.root
    checks = context.order.checks
    names_our_files = partial(_names_one_of, root, context.snapshot.files)
    is_no_copy = f"names {root}, which is your own folder and not an attempt's copy. Use a relative path."
    if any(map(names_our_files, [*context.command.words[1:], *checks])):
        yield f"The command or a check {is_no_copy}"
    for variable in _SEARCH_PATHS:
        if names_our_files(os.environ.get(variable, "")):
            yield f"{variable} {is_no_copy}"
    if link := next(_links_back(context), None):
        yield f"The link {link} {is_no_copy}"
    mark = next((file for file in _editable_marks() if names_our_files(_text_of(file))), None)
    if mark and not any("PYTHONPATH=" in check for check in checks):
        yield f"{mark} is an editable install, so tests may import your own folder. {_OWN_ENVIRONMENT}"
    for glob in context.protected:
        if not any(map(glob.covers, context.snapshot.files)):
            yield f"--protect {glob.given} matches no file yet."


def _editable_marks() -> Iterator[Path]:
    """In the environments that a check is likely to use."""
    programs = filter(None, map(shutil.which, ("python", "python3", "pytest")))
    prefixes = {Path(program).parent.parent for program in programs}
    prefixes.add(Path("~/.local").expanduser())
    if active := os.environ.get("VIRTUAL_ENV"):
        prefixes.add(Path(active))
    for prefix in sorted(prefixes):
        for pattern in _EDITABLE_MARKS:
            yield from prefix.glob(f"lib/python*/*-packages/{pattern}")


def _text_of(file: Path) -> str:
    with suppress(OSError):
        return file.read_text(errors="replace")
    return ""


def _names_one_of(root: Path, files: Collection[str], text: str) -> bool:
    """Or a folder that has some. What is ignored, such as a `.venv`, can only be named by its full path."""
    found = re.finditer(rf"{re.escape(str(root))}(?:/([\w./-]*)|(?![\w.-]))", text)
    named = tuple((one[1] or "").rstrip(".") for one in found)
    return bool(named) and any(path.startswith(named) for path in files)


def _links_back(context: AttemptContext) -> Iterator[str]:
    root = context.snapshot.repository.root
    for path, status in context.snapshot.files.items():
        with suppress(OSError):
            if stat.S_ISLNK(status.st_mode) and (root / path).readlink().is_relative_to(root):
                yield path
