"""Apply `fix` and `ranges` to a source on this machine, as a server does to the one that it compiles."""

import mmap
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from epcache_base.paths import normal_path
from epcache_base.problems import Problem, listing
from epcache_client.local.onnx_file import BFLOAT16, ELEMENT_TYPES, Constant, Input, external_locations, inputs_of


def constants_for(
    model: Path,
    fix: Mapping[str, float],
    ranges: Mapping[str, Sequence[float]],
    dims: Mapping[str, int],
    shapes: Mapping[str, Sequence[int]],
) -> list[Constant]:
    """Return the fixed inputs as constants. Raises `Problem` for a value or a range that does not fit the model."""
    if not (fix or ranges):
        return []
    inputs = inputs_of(model)
    if unknown := sorted({*fix, *ranges} - inputs.keys()):
        raise Problem("unknown_input", f"The model has no input {unknown[0]!r}. Its inputs are {listing(inputs)}.")
    for name, ends in ranges.items():
        for end in ends:
            _packed(end, name, inputs[name])
    constants = []
    for name, number in sorted(fix.items()):
        declared = [dims.get(size, size) if isinstance(size, str) else size for size in inputs[name].shape]
        shape = shapes.get(name, declared)
        if set(shape) - {1}:
            detail = f"Only an input of one element can be fixed, and {name!r} has the shape {list(shape)}."
            raise Problem("invalid_request", detail)
        constants.append(Constant(name, inputs[name].element_type, len(shape), _packed(number, name, inputs[name])))
    return constants


def add_weight_files(options: Any, model: Path, folder: Path) -> None:
    """Hand the weight files to a session of a model in memory. Not every plugin can read them from a named folder."""
    locations, buffers = sorted(external_locations(model)), []
    for location in locations:
        with (folder / normal_path(location)).open("rb") as file:
            is_empty = not file.seek(0, 2)  # which cannot be mapped
            buffers.append(b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    if locations:
        options.add_external_initializers_from_files_in_memory(locations, buffers, list(map(len, buffers)))
        options.weight_files = buffers  # the runtime keeps only their addresses


def _packed(number: float, name: str, declared: Input) -> bytes:
    """Return a number as the input's raw data. A float may be rounded, but not to 0 or to infinity."""
    label, code = ELEMENT_TYPES.get(declared.element_type, ("not of a plain number type", ""))
    try:
        data = struct.pack(f"<{code}", number)
        (held,) = struct.unpack(f"<{code}", data)
    except (struct.error, OverflowError):
        held = None
    if held != number and not (held and isinstance(held, float)):
        raise Problem("invalid_request", f"Input {name!r} is {label}, and cannot hold {number}.")
    if declared.element_type == BFLOAT16:  # the upper half of a float, rounded to even
        bits = int.from_bytes(data, "little")
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to_bytes(2, "little")
    return data
