"""The lowest and the highest number that each value can hold, as far as the graph alone shows."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from ep_context import attributes
from ep_context.compile.graph.constants import Constants, is_plain_number
from ep_context.compile.graph.cutter import Cutter
from ep_context.compile.graph.operators import MOVING, moved_inputs
from ep_context.compile.graph.shapes import FLOATS, element_of
from ep_context.compile.inputs.hints import Interval
from ep_context.signature import shape_of

INF = math.inf
ANY: Interval = (-INF, INF)

_FIXED: dict[str, Interval] = {
    **dict.fromkeys(("HardSigmoid", "Hardmax", "Sigmoid", "Softmax"), (0, 1)),
    **dict.fromkeys(("Cos", "Erf", "Sign", "Sin", "Softsign", "Tanh"), (-1, 1)),
    **dict.fromkeys(("ReduceL1", "ReduceL2", "ReduceSumSquare", "Softplus"), (0, INF)),
    **dict.fromkeys(("NonMaxSuppression", "NonZero", "Shape", "Size"), (0, 2**31 - 1)),
    "LogSoftmax": (-INF, 0),
}
_RISING: dict[str, Callable[[Any], Any]] = {
    "Ceil": np.ceil,
    "Exp": np.exp,
    "Floor": np.floor,
    "Log": lambda ends: np.log(np.maximum(ends, 0)),
    "Relu": lambda ends: np.maximum(ends, 0),
    "Round": np.rint,
    "Sqrt": lambda ends: np.sqrt(np.maximum(ends, 0)),
}
_WITHIN_THEIR_INPUT = {"GlobalAveragePool", "GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMean", "ReduceMin", "TopK"}


def union(intervals: Sequence[Interval]) -> Interval:
    """Return the shortest interval that holds them all."""
    return min(low for low, _ in intervals), max(high for _, high in intervals)


class Bounds:
    def __init__(
        self, cutter: Cutter, types: Mapping[str, onnx.TypeProto], constants: Constants, inputs: Mapping[str, Interval]
    ) -> None:
        """Work through the graph from its constants, and from what is known of its `inputs`."""
        self._cutter = cutter
        self._types = types
        self._constants = constants
        self._known: dict[str, Interval] = {}
        for name, (low, high) in inputs.items():
            least, most = self._of_type(name)
            self._known[name] = max(low, least), min(high, most)
        with np.errstate(all="ignore"):
            for node in cutter.nodes:
                for position, name in enumerate(node.output):
                    low, high = ANY
                    with contextlib.suppress(IndexError):  # an input or an axis that the graph does not tell
                        low, high = self._of_output(node, position)
                    least, most = self._of_type(name)
                    # What does not fit into its type wraps around.
                    self._known[name] = (low, high) if least <= low <= high <= most else (least, most)

    def __getitem__(self, name: str) -> Interval:
        if name not in self._known:
            values = self._constants.values(name)
            is_known = values.size and not np.isnan(values.max())
            self._known[name] = (float(values.min()), float(values.max())) if is_known else self._of_type(name)
        return self._known[name]

    def _of_type(self, name: str) -> Interval:
        element = element_of(name, self._types)
        if element in FLOATS or not is_plain_number(element):
            return ANY
        if element == TensorProto.BOOL:
            return 0, 1
        dtype: Any = helper.tensor_dtype_to_np_dtype(element)
        return np.iinfo(dtype).min, np.iinfo(dtype).max

    def _of_output(self, node: onnx.NodeProto, position: int) -> Interval:
        operator = node.op_type
        if operator in _FIXED:
            return _FIXED[operator]
        if operator in ("ArgMax", "ArgMin") or (operator, position) == ("TopK", 1):
            return 0, self._size(node.input[0], attributes.integer(node, "axis", -1 if position else 0)) - 1
        if position and operator != "Split":
            return ANY
        if operator in MOVING:
            return union([self[name] for name in moved_inputs(node)])
        first = self[node.input[0]]
        if operator in _WITHIN_THEIR_INPUT:
            return first
        if operator in _RISING:
            low, high = _RISING[operator](np.array(first, np.float64))
            return float(low), float(high)
        if operator == "Cast":
            return first if self._of_type(node.output[0]) == ANY else (np.trunc(first[0]), np.trunc(first[1]))
        if operator in ("CumSum", "ReduceSum"):
            return _product(first, (0 if operator == "CumSum" else 1, self._terms(node)))
        if operator in ("Abs", "Neg"):
            return _magnitude(first) if operator == "Abs" else (-first[1], -first[0])
        if operator == "Clip":
            lowest, highest = self._clip_limit(node, 1, "min", -INF), self._clip_limit(node, 2, "max", INF)
            return min(max(first[0], lowest[0]), highest[0]), min(max(first[1], lowest[1]), highest[1])
        if operator in ("Max", "Min"):
            pick, (lows, highs) = (
                max if operator == "Max" else min,
                zip(*map(self.__getitem__, node.input), strict=True),
            )
            return pick(lows), pick(highs)
        return self._of_pair(node, first, self[node.input[1]]) if len(node.input) == 2 else ANY

    def _of_pair(self, node: onnx.NodeProto, first: Interval, second: Interval) -> Interval:
        operator = node.op_type
        if operator == "Add":
            return first[0] + second[0], first[1] + second[1]
        if operator == "Sub":
            return first[0] - second[1], 0 if self._is_maximum_of(*node.input[::-1]) else first[1] - second[0]
        is_square = (operator == "Mul" and node.input[0] == node.input[1]) or (operator == "Pow" and second == (2, 2))
        if is_square:
            return _product(_magnitude(first), _magnitude(first))
        if operator == "Mul":
            return _product(first, second)
        if operator == "Div" and (second[0] > 0 or second[1] < 0):
            low, high = _product(first, (1 / second[1], 1 / second[0]))
            return (low, high) if self._of_type(node.output[0]) == ANY else (np.floor(low), np.ceil(high))
        if operator == "Mod" and second[0] > 0:
            return 0 if first[0] >= 0 else -second[1], second[1]
        return ANY

    def _is_maximum_of(self, name: str, of: str) -> bool:
        """Return whether the value is the other's maximum along an axis, as a softmax subtracts it."""
        while (maker := self._cutter.maker.get(name)) is not None:
            node = self._cutter.nodes[maker]
            variables = [each for each in node.input if each not in self._constants] or [""]
            if node.op_type == "ReduceMax":
                return node.input[0] == of
            if node.op_type not in ("Expand", "Identity", "Max", "Reshape", "Unsqueeze"):
                break
            name = variables[0]
        return False

    def _size(self, name: str, axis: int) -> float:
        size = (shape_of(self._types.get(name, onnx.TypeProto())) or [])[axis]
        return size if isinstance(size, int) else INF

    def _terms(self, node: onnx.NodeProto) -> float:
        """Return how many values a sum adds up at most."""
        listed = attributes.find(node, "axes")
        axes = list(listed.ints) if listed else self._constants.values("".join(node.input[1:2])).tolist()
        return math.prod(self._size(node.input[0], axis) for axis in axes) if axes else INF

    def _clip_limit(self, node: onnx.NodeProto, position: int, attribute: str, otherwise: float) -> Interval:
        if any(node.input[position : position + 1]):
            return self[node.input[position]]
        stated = attributes.find(node, attribute)
        return (stated.f, stated.f) if stated else (otherwise, otherwise)


def _product(first: Interval, second: Interval) -> Interval:
    corners = [a * b if a and b else 0 for a in first for b in second]  # zero times infinity is still zero
    return min(corners), max(corners)


def _magnitude(interval: Interval) -> Interval:
    low, high = interval
    return max(low, -high, 0), max(-low, high)
