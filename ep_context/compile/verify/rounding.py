"""The model of rounding: a model that the CPU provider runs with each value rounded as a target would hold it."""

import itertools
from collections.abc import Container, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ep_context import attributes
from ep_context.compile.graph.names import node_id
from ep_context.compile.graph.operators import MOVING, is_quantised, moved_inputs
from ep_context.compile.graph.shapes import all_types, element_of
from ep_context.compile.inputs.roles import DATA, Roles
from ep_context.compile.messages import Precision
from ep_context.walk import all_graphs

_FLOAT, _HALF = TensorProto.FLOAT, TensorProto.FLOAT16
_LARGEST_HALF = float(np.finfo(np.float16).max)
_FLOAT_BITS, _HALF_BITS, _BYTE_BITS = 24, 11, 8
_BITS = {"f32": 22, "bf16": 8}
"""Of the significand. In float32, two bits go to another order of operations."""
_ACTIVATIONS = {"Elu", "Erf", "FastGelu", "Gelu", "HardSwish", "Mish", "QuickGelu", "Sigmoid", "Softmax", "Softplus"}
_ACTIVATION_BITS = 9
"""A float16 kernel approximates these, and was measured at 2 to 10 times the error of rounding alone."""
_LARGEST_SPLIT = 1e33
_MAX_ROUNDED_WEIGHTS = 1 << 16
"""A larger weight would have to be copied, and its rounding is of the same size as that of the layer's input."""
_NUMBER_ROLES = (DATA, "boxes", "cache", "mask")
_WIDE_INTEGERS = (TensorProto.INT16, TensorProto.UINT16, TensorProto.INT32)


def add_rounding(model: onnx.ModelProto, rounded: Container[str], precision: Precision) -> None:
    """Have the nodes with these ids round what they read and what they make, in place.

    What is quantised to 8 bits is first moved by a fraction of a step, since no two kernels round all ties alike.
    """
    types, roles = all_types(model), Roles(model)
    rounder = _Rounder(model, types, precision)
    weights = {tensor.name: int(np.prod(tensor.dims)) for tensor in model.graph.initializer}
    for graph in reversed(list(all_graphs(model))):  # a node is copied with its subgraphs, so those come first
        nodes, versions, is_main = list(graph.node), dict[str, str](), graph is model.graph
        for node in nodes:
            if _quantises_to_bytes(node, types) and node.input[0] not in weights:
                node.input[0] = rounder.shorten(node.input[0], node.input[0], _BYTE_BITS)
            if not (is_main and node_id(node) in rounded):
                rounder.nodes.append(node)
                continue
            if node.op_type in MOVING and all(versions.get(name) == name for name in moved_inputs(node)):
                versions |= {name: name for name in node.output}
                rounder.nodes.append(node)
                continue
            for position, name in enumerate(() if node.op_type in MOVING else node.input):
                is_number = roles.at(node, position).role in _NUMBER_ROLES
                if rounder.can_round(name) and is_number and weights.get(name, 0) <= _MAX_ROUNDED_WEIGHTS:
                    node.input[position] = versions[name] = versions.get(name) or rounder.round(name, name)
            rounder.nodes.append(node)
            for position, name in enumerate(node.output):
                if rounder.can_round(name):
                    node.output[position], versions[name] = f"{name}/epcache.unrounded", name
                    made, is_coarse = node.output[position], precision == "f16" and node.op_type in _ACTIVATIONS
                    rounder.round(rounder.shorten(made, name, _ACTIVATION_BITS) if is_coarse else made, name)
                    rounder.nodes[-1].output[0] = name
        rounder.move_into(graph)


def _quantises_to_bytes(node: onnx.NodeProto, types: Mapping[str, onnx.TypeProto]) -> bool:
    if node.op_type == "QuantizeLinear":
        stated = (types[name].tensor_type.elem_type for name in (*node.input[2:], *node.output) if name in types)
        return all(each not in _WIDE_INTEGERS for each in (*stated, attributes.integer(node, "output_dtype", 0)))
    return is_quantised(node) and node.op_type.startswith("DynamicQuantize")


class _Rounder:
    """Writes down nodes, and the rounding between them."""

    def __init__(self, model: onnx.ModelProto, types: Mapping[str, onnx.TypeProto], precision: Precision) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._model = model
        self._types = types
        self._precision = precision
        self._opset = next((opset.version for opset in model.opset_import if not opset.domain), 0)
        self._numbers = itertools.count()
        self._constants: dict[float, str] = {}

    def move_into(self, graph: onnx.GraphProto) -> None:
        copies, self.nodes = onnx.GraphProto(node=self.nodes), []
        graph.ClearField("node")
        graph.node.extend(copies.node)

    def can_round(self, name: str) -> bool:
        return element_of(name, self._types) in (_FLOAT, _HALF)

    def round(self, name: str, like: str) -> str:
        """Return the name of the rounded value. It has the type of `like`."""
        if (
            element_of(like, self._types) == _HALF
        ):  # the CPU provider computes these in float32, and drops the casts between
            return self._add("Cast", self._split(self._add("Cast", name, to=_FLOAT), _HALF_BITS), to=_HALF)
        if self._precision != "f16":
            return self._split(name, _BITS[self._precision])
        return self._add("Cast", self._add("Cast", self._clip(name, _LARGEST_HALF), to=_HALF), to=_FLOAT)

    def shorten(self, name: str, like: str, bits: int) -> str:
        """Return the name of the value with so many significant bits, unless `like` is a float16."""
        return name if element_of(like, self._types) == _HALF else self._split(name, bits)

    def _split(self, name: str, bits: int) -> str:
        """Round to so many significant bits by Veltkamp's splitting. What fits them stays exact, as does infinity."""
        finite = self._clip(name, _LARGEST_SPLIT)
        scaled = self._add("Mul", finite, self._constant(2.0 ** (_FLOAT_BITS - bits) + 1))
        short = self._add("Sub", scaled, self._add("Sub", scaled, finite))
        return self._add("Sub", name, self._add("Sub", finite, short))

    def _clip(self, name: str, limit: float) -> str:
        if self._opset < 11:
            return self._add("Clip", name, min=-limit, max=limit)
        return self._add("Clip", name, self._constant(-limit), self._constant(limit))

    def _add(self, operator: str, *inputs: str, **how: Any) -> str:
        self.nodes.append(helper.make_node(operator, inputs, [f"epcache.rounding/{next(self._numbers)}"], **how))
        return str(self.nodes[-1].output[0])

    def _constant(self, number: float) -> str:
        if number not in self._constants:
            name = self._constants[number] = f"epcache.rounding/{next(self._numbers)}"
            self._model.graph.initializer.append(numpy_helper.from_array(np.array(number, np.float32), name))
        return self._constants[number]
