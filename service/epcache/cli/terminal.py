"""Tables and progress on a terminal. A stranger's text is never taken as markup."""

import contextlib
import sys
from collections.abc import Iterator, Sequence

from epcache_client.terminal import Show, plain, say, silent


def table(rows: Sequence[Sequence[str]], indent: str = "") -> None:
    rows = [[plain(cell).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        say(indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


@contextlib.contextmanager
def progress() -> Iterator[Show]:
    """A spinner with the time so far on a terminal, and nothing elsewhere."""
    if not sys.stderr.isatty():
        yield silent
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = (SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("starting")
        yield lambda text: bar.update(task, description=plain(text))
