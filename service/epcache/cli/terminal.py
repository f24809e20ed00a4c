"""Output for people. Names in a model are a stranger's text, so nothing is taken as markup or as an escape code."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator, Sequence

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

Show = Callable[[str], None]
"""Says what is going on now."""


def plain(text: str) -> str:
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def say(text: str, *, error: bool = False) -> None:
    print(plain(text), file=sys.stderr if error else sys.stdout)


def table(rows: Sequence[Sequence[str]], indent: str = "") -> None:
    rows = [[plain(cell).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        say(indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def size(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB" if count >= 2**20 else f"{count:,} bytes"


@contextlib.contextmanager
def progress() -> Iterator[Show]:
    """A spinner with the time so far on a terminal, and nothing elsewhere."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = (SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("starting")
        yield lambda text: bar.update(task, description=plain(text))


def counted(chunks: Iterator[bytes], show: Show, what: str, total: int) -> Iterator[bytes]:
    done = 0
    for chunk in chunks:
        done += len(chunk)
        show(f"{what}: {size(done)} of {size(total)}")
        yield chunk
