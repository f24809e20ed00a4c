"""Inputs that preparation leaves for the proof, where it knows better ones than can be generated."""

import pickle
from pathlib import Path
from typing import Any, NamedTuple

from ep_context.compile.inputs.samples import Feed


class PreparedCase(NamedTuple):
    description: str
    feed: Feed
    floats: dict[str, Any] = {}
    """For a quantised model, what the float model gave."""

    def write(self, folder: Path, number: int) -> None:
        """Keep it for every later step in this folder."""
        _file(folder, number).write_bytes(pickle.dumps(tuple(self), protocol=5))

    @classmethod
    def read(cls, folder: Path, number: int) -> "PreparedCase":
        """Return what was written."""
        return cls(*pickle.loads(_file(folder, number).read_bytes()))


def _file(folder: Path, number: int) -> Path:
    return folder / f"prepared-{number}.inputs"
