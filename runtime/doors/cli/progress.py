"""A progress bar on standard error, if that is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich import progress
from rich.console import Console


@contextmanager
def progress_bar(what: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """Yields what to call for each one that is done."""
    columns = (
        *progress.Progress.get_default_columns()[:2],
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
    )
    hidden, console = not sys.stderr.isatty(), Console(stderr=True)
    with progress.Progress(
        *columns, console=console, disable=hidden, redirect_stdout=sys.stdout.isatty()
    ) as bar:
        yield partial(bar.advance, bar.add_task(what, total=total))
