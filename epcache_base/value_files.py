"""A model's inputs or outputs as an `.npz` that holds no pickle, since it comes from or goes to another machine.

The entry `layout` is JSON with each value by name; in it, an array of numbers is the name of another entry.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np


def save_values(path: Path, values: Mapping[str, Any]) -> None:
    """Write tensors, sequences and maps, by name."""
    arrays: dict[str, Any] = {}

    def describe(value: Any) -> Any:
        if isinstance(value, list):
            return [describe(each) for each in value]
        if isinstance(value, dict):
            return {"map": list(value.items())}
        if not isinstance(value, np.ndarray | np.generic):
            return value
        if value.dtype.kind in "OU":
            return {"strings": value.ravel().tolist(), "shape": value.shape}
        arrays[name := str(len(arrays))] = value
        return {"array": name}

    layout = json.dumps({name: describe(value) for name, value in values.items()})
    np.savez(path, layout=np.frombuffer(layout.encode(), np.uint8), **arrays)


def load_values(path: Path) -> dict[str, Any]:
    """Return what `save_values` wrote."""
    with np.load(path, allow_pickle=False) as arrays:

        def restore(entry: Any) -> Any:
            if isinstance(entry, list):
                return [restore(each) for each in entry]
            if not isinstance(entry, dict):
                return entry
            if "strings" in entry:
                return np.array(entry["strings"], object).reshape(entry["shape"])
            return dict(entry["map"]) if "map" in entry else arrays[entry["array"]]

        return {name: restore(entry) for name, entry in json.loads(arrays["layout"].tobytes()).items()}
