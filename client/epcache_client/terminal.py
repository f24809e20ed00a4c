"""Text for people. Names in a model are a stranger's text, so nothing is taken as an escape code."""

import contextlib
import errno
import json
import math
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from epcache_base.problems import Code, Problem

_CONTROL = "[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
_COUNT = r":? [\d,.]+( MiB| bytes)? of [\d,.]+( MiB| bytes)?$"

Show = Callable[[str], None]
"""Says what is going on now."""


def silent(_: str) -> None:
    """Show nothing."""


def plain(text: str) -> str:
    """Return `text` with its control characters escaped."""
    return re.sub(_CONTROL, lambda found: ascii(found[0])[1:-1], text)


def say(text: str, *, error: bool = False) -> None:
    """Print `text` with its control characters escaped, to standard error with `error`."""
    print(plain(text), file=sys.stderr if error else sys.stdout)


def table(rows: Sequence[Sequence[str]], indent: str = "") -> None:
    """Print `rows` in aligned columns."""
    rows = [[plain(cell).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        say(indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def line_by_line(patience: float = 2) -> Show:
    """Return a function that prints each step once, as a line on standard error.

    A step that counts how far it is gets its line once it has lasted `patience` seconds, and a look-up gets none. So a
    hit prints nothing.
    """
    lock, last, due = threading.Lock(), "", dict[str, float]()

    def show(text: str) -> None:
        nonlocal last
        step, now = re.sub(_COUNT, "", text), time.monotonic()
        with lock:
            if step != text:
                if now < due.setdefault(step, now + patience):
                    return
                due[step] = math.inf  # several transfers may take turns
            elif step == last or step.startswith("looking "):
                return
            last = step
            with contextlib.suppress(OSError):  # the work goes on if nobody reads this
                if sys.stderr:
                    say(step.replace("\n", " "), error=True)

    return show


def size(count: int) -> str:
    """Return a number of bytes as text."""
    return f"{count / 2**20:,.1f} MiB" if count >= 2**20 else f"{count:,} bytes"


def percentage(share: float) -> str:
    """Return a share as text, which says 0% or 100% only if it is exactly that."""
    if 0 < share < 0.001:
        return "under 0.1%"
    return "over 99.9%" if 0.999 < share < 1 else f"{round(share * 100, 1):g}%"


def counted(chunks: Iterable[bytes], show: Show, what: str, total: int, done: int = 0) -> Iterator[bytes]:
    """Yield `chunks`, and show how many of `total` bytes have passed, counting from `done`."""
    for chunk in chunks:
        done += len(chunk)
        show(f"{what}: {size(done)} of {size(total)}")
        yield chunk


EXIT_CODES = "Exit codes: 0 done; 1 the model or request is at fault; 2 wrong usage; 3 the server or machine is."


def report_failure(error: Problem | OSError, as_json: bool) -> int:
    """Print an error, also as JSON with `as_json`, and return the exit code."""
    if isinstance(error, OSError):
        codes: dict[int, Code] = {errno.ENOENT: "not_found", errno.ENOSPC: "disk_full", errno.EDQUOT: "disk_full"}
        error = Problem(codes.get(error.errno or 0, "invalid_request"), f"{error}.")
    if as_json:
        print(json.dumps(error.document(), indent=2))
    if log := error.extra.get("log"):
        say(log.rstrip(), error=True)
    say(f"epcache: {error.detail} ({error.code})", error=True)
    return 3 if error.status >= 500 or error.status == 429 else 1
