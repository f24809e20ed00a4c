"""Make one node of an RMS normalisation that is spelled in plain operators, as PyTorch exports it.

A language model has a few activations in the thousands. Their squares pass float16's range, so a device that computes
each operator in float16 gets the plain spelling wrong, though its own kernel for the whole is right.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from ep_context import attributes, tensors
from ep_context.compile.graph.cutter import Cutter
from ep_context.compile.graph.names import node_id
from ep_context.compile.graph.shapes import all_types
from ep_context.signature import shape_of
from ep_context.walk import operator_name

FUSED_NORM = "SimplifiedLayerNormalization"


class _Norm(NamedTuple):
    nodes: list[int]
    epsilon: float
    ones: NDArray[Any]


def fuse_rms_norms(model: onnx.ModelProto, on_cpu: Collection[str]) -> onnx.ModelProto:
    """Return `model`, or a copy with such nodes fused. A chain stays as it is if one of its ids is `on_cpu`."""
    squares = [index for index, node in enumerate(model.graph.node) if operator_name(node) == "Pow"]
    if not squares:
        return model
    cutter, types = Cutter(model), all_types(model)
    found = filter(None, (_norm_from(cutter, index, types) for index in squares))
    norms = {norm.nodes[-1]: norm for norm in found if all(node_id(cutter.nodes[i]) not in on_cpu for i in norm.nodes)}
    if not norms:
        return model
    fused, replaced = onnx.ModelProto(), {index for norm in norms.values() for index in norm.nodes}
    fused.CopyFrom(model)
    fused.graph.ClearField("node")
    for index, node in enumerate(cutter.nodes):
        if norm := norms.get(index):
            scale = numpy_helper.from_array(norm.ones, f"{node.output[0]}/unit_scale")
            inputs, how = [cutter.nodes[norm.nodes[0]].input[0], scale.name], {"axis": -1, "epsilon": norm.epsilon}
            fused.graph.initializer.append(scale)
            fused.graph.node.append(helper.make_node(FUSED_NORM, inputs, node.output, node.name))
            fused.graph.node[-1].attribute.extend(helper.make_attribute(*pair) for pair in how.items())
        elif index not in replaced:
            fused.graph.node.append(node)
    return fused


def _norm_from(cutter: Cutter, square: int, types: Mapping[str, onnx.TypeProto]) -> _Norm | None:
    """Return the chain `x / sqrt(mean(x ** 2) + epsilon)` over the last axis that starts at this node, if one does."""
    chain, x = [square], cutter.nodes[square].input[0]

    def extend(*operators: str) -> onnx.NodeProto | None:
        made = cutter.nodes[chain[-1]].output[0]
        readers = cutter.readers.get(made, [])
        if (
            len(readers) != 1
            or made in cutter.graph_outputs
            or operator_name(cutter.nodes[readers[0]]) not in operators
        ):
            return None
        chain.append(readers[0])
        return cutter.nodes[readers[0]]

    def scalar(names: Collection[str]) -> float | None:
        tensor = next((cutter.weights[name] for name in names if name in cutter.weights), None)
        if tensor is None or tensors.is_external(tensor) or list(tensor.dims) not in ([], [1]):
            return None
        return float(numpy_helper.to_array(tensor).item())

    shape = (shape_of(types[x]) if x in types else None) or []
    mean, add, root = extend("ReduceMean"), extend("Add"), extend("Sqrt")
    if not (mean and add and root and shape and isinstance(shape[-1], int)):
        return None
    axes: list[float | None] = [axis for each in mean.attribute if each.name == "axes" for axis in each.ints]
    listed = axes or [scalar(mean.input[1:])]
    is_over_last = listed in ([-1], [len(shape) - 1]) and attributes.integer(mean, "keepdims", default=1)
    epsilon, last = scalar(add.input), extend("Div", "Reciprocal")
    if not (last and is_over_last and epsilon and scalar(cutter.nodes[square].input[1:]) == 2):
        return None
    if list(last.input) != [x, root.output[0]]:
        is_inverse = last.op_type == "Reciprocal" or scalar(last.input[:1]) == 1
        product = extend("Mul")
        if not (is_inverse and product and x in product.input):
            return None
    element = types[x].tensor_type.elem_type
    if element not in (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16):
        return None
    return _Norm(chain, epsilon, np.ones(shape[-1], helper.tensor_dtype_to_np_dtype(element)))
