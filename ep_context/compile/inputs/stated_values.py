"""What a request says of its inputs' values: check it, keep it for later steps, and make the fixed ones constants."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ep_context.compile.graph.names import described, listed
from ep_context.compile.graph.shapes import set_shape
from ep_context.signature import shape_of
from epcache_base.problems import ModelError

Inputs = Mapping[str, onnx.ValueInfoProto]

_STATED_FILE = "inputs.json"
_NOT_NUMBERS = (TensorProto.UNDEFINED, TensorProto.STRING, TensorProto.COMPLEX64, TensorProto.COMPLEX128)


class StatedInputs(NamedTuple):
    """What samples and generated inputs must agree with, besides the model. Preparation leaves it in the folder."""

    required: list[str]
    """The inputs that the source must be fed, in order. They include the fixed ones."""
    ranges: dict[str, Sequence[float]]
    fixed: dict[str, float]

    def write(self, folder: Path) -> None:
        """Keep it for every later step in this folder."""
        (folder / _STATED_FILE).write_text(json.dumps(self))

    @classmethod
    def read(cls, folder: Path) -> "StatedInputs":
        """Return what was written; for a folder that was not prepared, that nothing is stated."""
        path = folder / _STATED_FILE
        return cls(*json.loads(path.read_text())) if path.exists() else cls([], {}, {})


def require_inputs(names: Sequence[str], inputs: Inputs, graph: onnx.GraphProto) -> None:
    """Raise `unknown_input` for a name that is not among `inputs`, which are those of `graph` but for its weights."""
    for name in (each for each in names if each not in inputs):
        is_weight = any(value.name == name for value in graph.input)
        cause = f"{name!r} is a weight, and becomes a constant" if is_weight else f"The model has no input {name!r}"
        raise ModelError("unknown_input", f"{cause}. Its inputs are {listed(inputs) or 'none'}.")


def check_ranges(inputs: Inputs, ranges: Mapping[str, Sequence[float]]) -> None:
    """Raise `invalid_request` for a range whose ends its input cannot hold."""
    for name, (low, high) in ranges.items():
        for end in (low, high):
            _require_held(end, inputs[name], f"The range {low}:{high} (range)")


def shrink_to_one(inputs: Iterable[onnx.ValueInfoProto], fixed: Collection[str]) -> None:
    """Make each free size of the fixed inputs 1, in a model that is not given the build's sizes."""
    for value in (each for each in inputs if each.name in fixed):
        set_shape(value, [size if isinstance(size, int) else 1 for size in shape_of(value.type) or []])


def constants_for(inputs: Inputs, fixed: Mapping[str, float]) -> list[TensorProto]:
    """Return each fixed input as a tensor. Raises `invalid_request` unless it is one number that can hold the value."""
    constants = []
    for name, number in sorted(fixed.items()):
        value, shape = inputs[name], shape_of(inputs[name].type) or []
        _require_held(number, value, f"The value {number} (fix)")
        if set(shape) - {1}:
            may_be_one = all(size == 1 for size in shape if isinstance(size, int))
            advice = "Give its sizes as 1 (dim, shape), or" if may_be_one else "Instead,"
            cause = f"Only an input of one element can be fixed, and {described([value])} is not one"
            raise ModelError("invalid_request", f"{cause}. {advice} say which values it takes (range).")
        dtype = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        constants.append(numpy_helper.from_array(np.array(number).astype(dtype).reshape([1] * len(shape)), name))
    return constants


def make_constant(model: onnx.ModelProto, constants: Sequence[TensorProto]) -> None:
    """Put each tensor in place of the input of its name, and of that input's default."""
    if not constants:
        return
    graph, names = model.graph, {tensor.name for tensor in constants}
    if model.ir_version < 4:  # until then, every initializer had to be an input, and none could be fed
        model.ir_version = 4
        names |= {tensor.name for tensor in graph.initializer}
    for position in reversed(range(len(graph.input))):
        if graph.input[position].name in names:
            del graph.input[position]
    defaults = {tensor.name: tensor for tensor in graph.initializer}
    for tensor in constants:
        (defaults.get(tensor.name) or graph.initializer.add()).CopyFrom(tensor)


def _require_held(number: float, value: onnx.ValueInfoProto, subject: str) -> None:
    """Raise unless the input holds the number. A float may be rounded, but not to 0 or past the largest of its type."""
    element = value.type.tensor_type.elem_type
    if element in _NOT_NUMBERS or element not in helper.get_all_tensor_dtypes():
        holds = "no real numbers"
    elif "INT" in TensorProto.DataType.Name(element) or element == TensorProto.BOOL:
        dtype = helper.tensor_dtype_to_np_dtype(element)
        limits = None if element == TensorProto.BOOL else ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
        low, high = (int(limits.min), int(limits.max)) if limits else (0, 1)
        if low <= number <= high and number == int(number):
            return
        holds = f"whole numbers from {low} to {high}" if limits else "true or false"
    else:
        floats = ml_dtypes.finfo(helper.tensor_dtype_to_np_dtype(element))  # type: ignore[no-untyped-call]
        least, most = float(floats.smallest_subnormal), float(floats.max)
        if not number or least / 2 < abs(number) <= most:
            return
        holds = f"0, and magnitudes from {least:.6g} to {most:.17g}"
    raise ModelError("invalid_request", f"{subject} does not fit input {described([value])}, which holds {holds}.")
