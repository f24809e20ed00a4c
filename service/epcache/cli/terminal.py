"""Tables and progress on a terminal. Untrusted text is never taken as markup."""

import contextlib
import json
import sys
from collections.abc import Iterator, Sequence

from pydantic_core import to_jsonable_python

from epcache_client.terminal import Show, line_by_line, plain, table


def table_or_json(rows: Sequence[Sequence[str]], document: object, as_json: bool) -> None:
    """Print `rows` as a table or, with `as_json`, the `document`, which may contain pydantic models."""
    if as_json:
        print(json.dumps(to_jsonable_python(document), indent=2))
    else:
        table(rows)


@contextlib.contextmanager
def progress() -> Iterator[Show]:
    """Yield a function that shows the current step: beside a spinner on a terminal, and elsewhere as a line."""
    if not sys.stderr.isatty():
        yield line_by_line()
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = (SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("starting")
        yield lambda text: bar.update(task, description=plain(text))
