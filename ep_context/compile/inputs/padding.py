"""How shorter inputs are brought to a graph's fixed sizes. The padding pass finds that out, and leaves it in a file."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_FILE = "padding.json"


class Padding(NamedTuple):
    sizes: Mapping[str, int] = {}
    """The graph's size of each dimension that is padded."""
    axes: Mapping[str, Sequence[str | None]] = {}
    """For each input that is padded, the dimension on each axis; None on an axis that is not."""
    values: Mapping[str, float] = {}
    """What each of those inputs is padded with."""
    least: Mapping[str, int] = {}
    """The smallest size of each dimension that the source takes."""

    @classmethod
    def read(cls, folder: Path) -> "Padding":
        """Return the padding of the model in `folder`, which for most models is none."""
        return cls(*json.loads((folder / _FILE).read_text())) if (folder / _FILE).exists() else cls()

    def write(self, folder: Path) -> None:
        """Leave it for the steps that follow."""
        (folder / _FILE).write_text(json.dumps(self))

    def shortened(self, name: str, array: NDArray[Any]) -> NDArray[Any]:
        """Return an input cut to two thirds of the graph's sizes at most, so that it needs padding."""
        ends = (dim and max(self.least[dim], self.sizes[dim] * 2 // 3) for dim in self.axes.get(name, ()))
        return array[tuple(map(slice, ends))] if name in self.axes else array

    def fitted(self, name: str, array: NDArray[Any]) -> NDArray[Any]:
        """Return an input at the graph's sizes. A longer one is cut, which suits a proof and no application."""
        axes = self.axes.get(name)
        if axes is None or len(axes) != array.ndim:
            return array
        shape = [self.sizes[dim] if dim else size for dim, size in zip(axes, array.shape, strict=True)]
        common = tuple(slice(min(pair)) for pair in zip(shape, array.shape, strict=True))
        padded = np.full(shape, self.values[name], array.dtype)
        padded[common] = array[common]
        return padded
