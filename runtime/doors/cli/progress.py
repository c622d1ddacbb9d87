"""A progress bar on standard error, if that is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial


@contextmanager
def progress_bar(what: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """A bar on standard error, if that is a terminal. Yields what to call for each one that is done."""
    if not sys.stderr.isatty():
        yield lambda: None
        return
    from rich import progress  # It is slow to import.
    from rich.console import Console

    columns = (
        *progress.Progress.get_default_columns()[:2],
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(
        *columns, console=Console(stderr=True), redirect_stdout=sys.stdout.isatty()
    ) as bar:
        yield partial(bar.advance, bar.add_task(what, total=total))
