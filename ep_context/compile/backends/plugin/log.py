"""Read what a provider logs. It tells nobody else why it leaves a node alone."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

_STDERR = 2
_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_ENTRY = re.compile(r"\[([EW]):onnxruntime:[^\]]*\] (.+)")
_REFUSAL = re.compile(r"fail|unsupported|not supported", re.I)


@contextlib.contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """Send the process's standard error, where the runtime's libraries write, into a file."""
    original = os.dup(_STDERR)
    try:
        with path.open("wb") as file:
            os.dup2(file.fileno(), _STDERR)
        yield
    finally:
        os.dup2(original, _STDERR)
        os.close(original)


def first_complaint(log: str) -> str | None:
    """Return the first error in `log`, or else the first warning that something was refused."""
    entries = _ENTRY.findall(_COLOURS.sub("", log))
    errors = (text for level, text in entries if level == "E")
    return next(errors, None) or next((text for _, text in entries if _REFUSAL.search(text)), None)
