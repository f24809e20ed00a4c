"""What the user and the graph say about the values of each input, beyond its role."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from ep_context import attributes
from ep_context.compile.graph.constants import Constants
from ep_context.compile.graph.defaults import default_of
from ep_context.compile.graph.operators import COMPARING, MOVING, PERIODIC, moved_inputs
from ep_context.compile.graph.shapes import FLOATS
from ep_context.compile.inputs.stated_values import StatedInputs
from ep_context.compile.inputs.values import Array
from ep_context.signature import true_inputs
from ep_context.walk import all_nodes

Interval = tuple[float, float]
_Test = Callable[[onnx.NodeProto], bool]

_LEAST_SCALE, _LARGEST_SCALE = 50, 30_000
"""A smaller divisor is a temperature or the like. Values up to the largest fit into float16."""
_ANGLE_SCALE = 1000
_MAX_COMPARED = 1024
_TOWARDS_AN_ANGLE = MOVING | {"Add", "Cast", "CumSum", "Div", "Einsum", "MatMul", "Mod", "Mul", "Resize", "Sub"}
_FILTERS = {"Conv", "DFT", "Gemm", "MatMul", "STFT"}
_TOWARDS_A_LEVEL = (
    MOVING
    | _FILTERS
    | {
        "Abs",
        "Add",
        "Cast",
        "Clip",
        "Max",
        "Mul",
        "Neg",
        "Pad",
        "Pow",
        "ReduceL2",
        "ReduceSum",
        "ReduceSumSquare",
        "Sqrt",
    }
)


class Hint(NamedTuple):
    stated: Interval | None = None
    """The user's range."""
    default: Array | None = None
    compared: tuple[float, ...] = ()
    """The constants that the input is compared with."""
    scale: float = 1
    """How large its values are meant to be, such as 255 where the model first divides by that."""
    becomes_float: bool = False
    becomes_angle: bool = False
    """Whether a multiple of it goes into a sine, as a position's or a time step's does."""
    becomes_level: bool = False
    """Whether it goes through filters into a logarithm, as sound does. That suits any loudness."""

    def fit(self, unit: Array) -> Array:
        """Return data of about unit size at the size that this input takes."""
        if self.stated is None:
            return unit if self.scale == 1 else (np.clip(unit, -2, 2) * self.scale).astype(np.float16)
        (low, high), unit = self.stated, np.clip(unit.astype(np.float64), -1, 1)
        return np.where(unit < 0, -unit * low, unit * high) if low < 0 < high else low + np.abs(unit) * (high - low)

    def limit(self, array: Array) -> Array:
        """Return `array` within the user's range."""
        return array if self.stated is None else np.asarray(np.clip(array, *self.stated)).astype(array.dtype)


def hints_for(model: onnx.ModelProto, folder: Path) -> dict[str, Hint]:
    """Return a hint for each input of a prepared model."""
    uses, ranges, hints = _Uses(model, folder), StatedInputs.read(folder).ranges, {}
    for value in true_inputs(model.graph):
        name, element = value.name, value.type.tensor_type.elem_type
        default, becomes_angle = default_of(value), uses.becomes_angle(name)
        scale = _ANGLE_SCALE if becomes_angle and len(value.type.tensor_type.shape.dim) <= 2 else 1  # not features
        hints[name] = Hint(
            stated=_as_interval(ranges[name], element) if name in ranges else None,
            default=None if default is None else numpy_helper.to_array(default),
            compared=uses.compared(name),
            scale=max(uses.scale(name), scale) if element in FLOATS else 1,
            becomes_float=uses.becomes_float(name),
            becomes_angle=becomes_angle,
            becomes_level=uses.becomes_level(name),
        )
    return hints


def _as_interval(stated: Sequence[float], element: int) -> Interval:
    low, high = stated
    return (low, high) if element in (*FLOATS, TensorProto.BFLOAT16) else (math.ceil(low), math.floor(high))


class _Uses:
    def __init__(self, model: onnx.ModelProto, folder: Path) -> None:
        self._constants = Constants(model.graph, folder)
        self._readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in all_nodes(model):
            for name in dict.fromkeys(node.input):
                self._readers[name].append(node)

    def compared(self, name: str) -> tuple[float, ...]:
        operands = (self._operand(node) for node, _ in self._first(name) if node.op_type in COMPARING)
        found = {each for operand in operands for each in np.unique(operand)[:_MAX_COMPARED].tolist()}
        return tuple(sorted(filter(math.isfinite, found)))

    def becomes_float(self, name: str) -> bool:
        return any(_is_cast_to_float(node) for node, _ in self._all(name))

    def scale(self, name: str) -> float:
        """Return the size that every first use of the value brings down to about 1."""
        least = min((self._scale_at(node, read) for node, read in self._first(name)), default=1)
        return min(least, _LARGEST_SCALE) if least >= _LEAST_SCALE else 1

    def becomes_angle(self, name: str) -> bool:
        def is_on_the_way(node: onnx.NodeProto) -> bool:
            return node.op_type in _TOWARDS_AN_ANGLE and not any(map(self._constants.is_matrix, node.input))

        def grows(node: onnx.NodeProto) -> bool:
            """Return whether it makes a large angle of a moderate value: by a row of frequencies, or a running sum."""
            by_row = node.op_type in ("Div", "Mul") and self._operand(node).size > 1
            return by_row or node.op_type in ("CumSum", "Einsum", "MatMul")

        return self._leads_to(name, PERIODIC, is_on_the_way, grows)

    def becomes_level(self, name: str) -> bool:
        return self._leads_to(name, {"Log"}, lambda n: n.op_type in _TOWARDS_A_LEVEL, lambda n: n.op_type in _FILTERS)

    def _leads_to(self, name: str, ends: Container[str], only_through: _Test, at_least_one: _Test) -> bool:
        queue, seen = [(name, False)], {(name, False)}
        for current, has_passed in queue:
            for node in self._readers[current]:
                if node.op_type in ends and has_passed:
                    return True
                if only_through(node) and (node.op_type not in MOVING or current in moved_inputs(node)):
                    onward = [(made, has_passed or at_least_one(node)) for made in node.output]
                    queue += [each for each in onward if each not in seen]
                    seen.update(onward)
        return False

    def _scale_at(self, node: onnx.NodeProto, read: str) -> float:
        operand = np.abs(self._operand(node).astype(np.float64))
        size = float(np.median(operand)) if operand.size else 0
        if not 0 < size < math.inf:
            return 1
        if node.op_type == "Div" and node.input[0] == read:
            return size
        # A mean that is subtracted lies in the middle of the range.
        return {"Mul": 1 / size, "Sub": 2 * size, "Add": 2 * size}.get(node.op_type, 1)

    def _operand(self, node: onnx.NodeProto) -> Array:
        return next((self._constants.values(name) for name in node.input if name in self._constants), np.empty(0))

    def _first(self, name: str) -> Iterator[tuple[onnx.NodeProto, str]]:
        """Yield the nodes that first compute with the value, each with the name under which it reads it."""
        return ((node, read) for node, read in self._all(name) if not _hands_on(node, read))

    def _all(self, name: str) -> Iterator[tuple[onnx.NodeProto, str]]:
        queue, seen = [name], {name}
        for current in queue:
            for node in self._readers[current]:
                if node.op_type not in ("Shape", "Size"):
                    yield node, current
                if _hands_on(node, current):
                    queue += [made for made in node.output if made not in seen]
                    seen.update(node.output)


def _hands_on(node: onnx.NodeProto, name: str) -> bool:
    return node.op_type == "Cast" or (node.op_type in MOVING and name in moved_inputs(node))


def _is_cast_to_float(node: onnx.NodeProto) -> bool:
    return node.op_type == "Cast" and attributes.integer(node, "to", 0) in FLOATS
