"""Read from a float graph what can be quantised: which nodes, which of their operands, and which values are masks."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from ep_context import attributes, tensors
from ep_context.compile.graph.constants import Constants
from ep_context.compile.graph.cutter import Cutter
from ep_context.compile.graph.dataflow import Dataflow
from ep_context.compile.graph.names import node_id
from ep_context.compile.graph.operators import chosen_outputs, is_step
from ep_context.compile.graph.shapes import all_types, element_of
from ep_context.compile.inputs.roles import DATA, Roles
from ep_context.compile.rewrites.norm_fusion import FUSED_NORM, fuse_rms_norms

MASKED = -4000.0
"""A score below this was masked. Exporters add anything from -10,000 to minus infinity."""


def _named(names: str) -> frozenset[str]:
    return frozenset(names.split())


_VIEWS = _named(
    "DepthToSpace Expand Flatten Gather GatherElements GlobalMaxPool MaxPool ReduceMax ReduceMin Reshape Resize Slice "
    "SpaceToDepth Split Squeeze Tile Transpose Unsqueeze"
)
"""Their output has their first input's scale."""
_UNARY = _named(
    "Abs AveragePool Clip Elu Exp Gelu GlobalAveragePool HardSigmoid HardSwish LeakyRelu Log LogSoftmax Neg Pad "
    "ReduceMean Relu Sigmoid Softmax Sqrt Tanh"
)
_ELEMENTWISE = _named("Add Concat Div MatMul Max Min Mul Pow PRelu Sub")
NORMS = _named("InstanceNormalization LayerNormalization")
_LAYERS = NORMS | _named("Conv ConvTranspose Gemm MatMul")
_ENDS_A_MASKS_WAY = _LAYERS | _named("Einsum Softmax")
_FLOAT_ROLES = (DATA, "boxes", "cache")


class Layer(NamedTuple):
    """A node with learned weights."""

    weight: str
    axis: int | None
    """Along it, each channel has its own scale."""
    bias: str
    adder: int | None = None
    """The node that adds a MatMul's bias."""


class Layout:
    """Nodes go by their index. What counts positions or sizes, or makes a mask, has no data in it and stays float."""

    def __init__(self, model: onnx.ModelProto, folder: Path, kept: Collection[str], masks: Collection[str]) -> None:
        """`kept` are the ids of nodes that stay float, and `masks` the inputs that hold masked scores."""
        self.cutter = cutter = Cutter(model)
        self.types = all_types(model)
        self.constants = Constants(model.graph, folder)
        self.data, self._past = self._follow_data()
        self.masked = self._masked_values(masks)
        """The values between a mask's constant and its Softmax, with those constants."""
        self.operands: dict[int, list[int]] = {}
        """For each node that can compute in integers, the positions of the inputs that then are integers."""
        self.layers: dict[int, Layer] = {}
        floats = {*kept, *self._in_rms_norms()}
        for index, node in enumerate(cutter.nodes):
            if node_id(node) in self.data and node_id(node) not in floats and node_id(node) not in self._past:
                self._add(index, node)

    def is_float(self, name: str) -> bool:
        """Return whether a value is a float32 tensor."""
        return element_of(name, self.types) == TensorProto.FLOAT

    def is_view(self, index: int) -> bool:
        """Return whether a node's output has the scale of its input. That scale does a Relu's work, too."""
        node = self.cutter.nodes[index]
        if index not in self.operands or index in self.layers or node.input[0] in self.constants:
            return False
        name = node.input[0]
        is_only_use = self.cutter.readers[name] == [index] and name not in self.cutter.graph_outputs
        maker = self.cutter.maker.get(name, -1)
        computes = maker in self.operands and self.cutter.nodes[maker].op_type not in (*_VIEWS, "Sigmoid", "Tanh")
        return node.op_type in _VIEWS or (node.op_type in ("Clip", "Relu") and is_only_use and computes)

    def guarded(self, index: int) -> str | None:
        """Return `x` if the node is `Where(IsNaN(x), _, x)`, which PyTorch puts after each Softmax of an attention."""
        cutter, node = self.cutter, self.cutter.nodes[index]
        if node.op_type != "Where" or node.input[0] not in cutter.maker or node.output[0] in cutter.graph_outputs:
            return None
        test = cutter.nodes[cutter.maker[node.input[0]]]
        return node.input[2] if (test.op_type, test.input[:1]) == ("IsNaN", [node.input[2]]) else None

    def activations(self, index: int) -> list[str]:
        """Return the values that an integer node reads and makes, without its constants."""
        node = self.cutter.nodes[index]
        read = (node.input[position] for position in self.operands[index])
        return [name for name in (*read, *node.output) if name not in self.constants and self.is_float(name)]

    def judged(self) -> list[str]:
        """Return the values whose error counts: the outputs, or for those that follow a choice, what it is made on."""
        cutter = self.cutter
        outputs = [value.name for value in cutter.model.graph.output if value.name not in self._past]
        scores = (name for node in cutter.nodes if _selects(node) for name in node.input if name in self.data)
        return list(dict.fromkeys([*outputs, *(name for name in scores if name not in self._past)]))

    def _follow_data(self) -> tuple[set[str], set[str]]:
        """Return the floats that carry data, and the values that follow a choice among those."""
        cutter, roles = self.cutter, Roles(self.cutter.model).of_inputs
        fed, past = set(roles), set[str]()
        data = {name for name, role in roles.items() if role.name in _FLOAT_ROLES and self._is_real(name)}
        for node, reads in zip(cutter.nodes, cutter.reads, strict=True):
            if node.op_type in ("Shape", "Size") or fed.isdisjoint(reads):
                continue
            fed.update(node.output)
            has_data = not data.isdisjoint(reads)
            if has_data or (node.op_type in (*_LAYERS, "Gather") and any(map(self.constants.is_matrix, reads))):
                data.update(filter(self._is_real, node.output))
            if not past.isdisjoint(reads) or (has_data and _selects(node)):
                past.update(node.output)
        return data, past

    def _is_real(self, name: str) -> bool:
        return element_of(name, self.types) in (TensorProto.FLOAT, TensorProto.FLOAT16)

    def _masked_values(self, inputs: Collection[str]) -> set[str]:
        cutter, flow = self.cutter, Dataflow(self.cutter.model)
        scores = (node.input[0] for node in cutter.nodes if node.op_type == "Softmax")
        ends = {name for node in cutter.nodes if node.op_type in _ENDS_A_MASKS_WAY for name in node.output}
        # A ConstantOfShape carries no input's values, so the way ends at its output.
        way = flow.upstream(scores, lambda name: name not in ends and self.is_float(name))
        starts = [name for name in way if name in inputs or _is_mask(self._constant_values(name))]
        return flow.downstream(starts, way.__contains__)

    def _constant_values(self, name: str) -> np.ndarray:
        maker = self.cutter.nodes[self.cutter.maker[name]] if name in self.cutter.maker else None
        if maker and maker.op_type == "ConstantOfShape" and (value := attributes.find(maker, "value")):
            return numpy_helper.to_array(value.t)
        return self.constants.values(name)

    def _in_rms_norms(self) -> set[str]:
        """Return the nodes of each spelled-out RMS norm. Its squares fit no 16 bits, and a vendor fuses it whole."""
        fused = fuse_rms_norms(self.cutter.model, ())
        left = {node_id(node) for node in fused.graph.node if node.op_type != FUSED_NORM}
        return {node_id(node) for node in self.cutter.nodes} - left

    def _add(self, index: int, node: onnx.NodeProto) -> None:
        operator, inputs = node.op_type, node.input
        if node.domain or not self.is_float(node.output[0]) or (operator != "Split" and any(node.output[1:])):
            return
        if layer := self._layer(node):
            self.layers[index], self.operands[index] = layer, [] if operator == "Gather" else [0]
        elif operator in _VIEWS or (operator in _UNARY and not (operator == "Pad" and self._pads_with_a_value(node))):
            self.operands[index] = [0]
        elif operator == "Where":
            self.operands[index] = [1, 2]
        # A divisor may be a length, or as near zero as no calibration input was.
        elif operator in _ELEMENTWISE and (operator not in ("Div", "Pow") or inputs[1] in self.constants):
            self.operands[index] = list(range(len(inputs)))
        if index in self.operands and not all(self._is_operand(inputs[each]) for each in self.operands[index]):
            del self.operands[index]
            self.layers.pop(index, None)

    def _is_operand(self, name: str) -> bool:
        return self.is_float(name) and (name in self.masked or bool(np.isfinite(self.constants.values(name)).all()))

    def _pads_with_a_value(self, node: onnx.NodeProto) -> bool:
        value = "".join(node.input[2:3])
        return bool(value and (value not in self.constants or self.constants.values(value).any()))

    def _layer(self, node: onnx.NodeProto) -> Layer | None:
        weights, operator = self.cutter.weights, node.op_type
        if operator == "Gather":
            is_table = node.input[0] in weights and len(weights[node.input[0]].dims) == 2
            is_large = is_table and tensors.is_external(weights[node.input[0]])
            return Layer(node.input[0], 0, "") if is_large and not attributes.integer(node, "axis", 0) else None
        if operator not in _LAYERS or node.input[0] in weights:
            return None
        weight, bias = node.input[1], "".join(node.input[2:3])
        if weight not in weights or (bias and bias not in weights):
            return None
        dims = list(weights[weight].dims)
        if operator == "MatMul":
            return self._matrix_layer(node, dims[1]) if len(dims) == 2 else None
        if operator == "Gemm":
            axis = 1 - attributes.integer(node, "transB", 0)
            factors = {each.f for each in node.attribute if each.name in ("alpha", "beta")}
            is_plain = factors <= {1} and not attributes.integer(node, "transA", 0)
            return Layer(weight, axis, bias) if is_plain and (not bias or weights[bias].dims == [dims[axis]]) else None
        is_grouped = attributes.integer(node, "group", 1) > 1
        return Layer(weight, {"Conv": 0, "ConvTranspose": None if is_grouped else 1}.get(operator), bias)

    def _matrix_layer(self, node: onnx.NodeProto, columns: int) -> Layer:
        cutter, output = self.cutter, node.output[0]
        readers = cutter.readers.get(output, [])
        if len(readers) == 1 and cutter.nodes[readers[0]].op_type == "Add" and output not in cutter.graph_outputs:
            for name in cutter.nodes[readers[0]].input:
                if name in cutter.weights and cutter.weights[name].dims == [columns]:
                    return Layer(node.input[1], 1, name, readers[0])
        return Layer(node.input[1], 1, "")


def _selects(node: onnx.NodeProto) -> bool:
    """Return whether the node picks among its input's values, so that a near tie changes its output wholly."""
    return bool(chosen_outputs(node)) and not is_step(node)


def _is_mask(values: np.ndarray) -> bool:
    is_masked = values <= 2 * MASKED
    return bool(is_masked.any() and (is_masked | (values == 0)).all())
