"""Take the empty constants out of an `If`'s results, since compilers refuse the whole node for them."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ep_context import attributes
from ep_context.compile.graph.names import EMPTY_CHOICE, node_id
from ep_context.compile.passes.draft import Draft
from ep_context.signature import value_types

_BRANCHES = ("then_branch", "else_branch")


def separate_empty_results(draft: Draft) -> None:
    """Have such a branch return a stand-in, which a second, small `If` replaces by the empty tensor.

    A merged decoder does all its work in one `If`, and returns an empty cache for the part that does not change.
    """
    graph = draft.proto.graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if node.op_type != "If" or node.domain:
            continue
        bodies = {each.name: each.g for each in node.attribute if each.name in _BRANCHES}
        empty = {side: _empty_results(body, weights) for side, body in bodies.items()}
        computes = any(each.op_type not in ("Constant", "Identity") for body in bodies.values() for each in body.node)
        if computes and any(empty.values()):
            graph.node.insert(index + 1, _separate(graph, node, bodies, empty))


def _empty_results(body: onnx.GraphProto, weights: Mapping[str, onnx.TensorProto]) -> dict[int, onnx.TensorProto]:
    constants = {**weights, **{tensor.name: tensor for tensor in body.initializer}}
    for node in body.node:
        if node.op_type == "Constant" and (value := attributes.find(node, "value")):
            constants[node.output[0]] = value.t
        elif node.op_type == "Identity" and node.input[0] in constants:
            constants[node.output[0]] = constants[node.input[0]]
    results = ((position, constants.get(value.name)) for position, value in enumerate(body.output))
    return {position: tensor for position, tensor in results if tensor and 0 in tensor.dims}


def _separate(
    graph: onnx.GraphProto,
    node: onnx.NodeProto,
    bodies: Mapping[str, onnx.GraphProto],
    empty: Mapping[str, Mapping[int, onnx.TensorProto]],
) -> onnx.NodeProto:
    """Change `node` in place, and return the `If` that follows it."""
    types, label = value_types(graph), f"{node.name or node_id(node)}{EMPTY_CHOICE}"
    choices = {side: onnx.GraphProto(name=f"{label}/{side}") for side in bodies}
    outputs = []
    for position in sorted({position for found in empty.values() for position in found}):
        name, filled = node.output[position], f"{node.output[position]}/filled"
        for side, body in bodies.items():
            result, chosen = body.output[position], f"{name}/{side}"
            choices[side].output.append(helper.make_value_info(chosen, result.type))
            if (tensor := empty[side].get(position)) is None:
                choices[side].node.append(helper.make_node("Identity", [filled], [chosen]))
                continue
            choices[side].node.append(helper.make_node("Constant", [], [chosen], value=tensor))
            shape = [size or 1 for size in tensor.dims]
            stand_in = numpy_helper.from_array(np.zeros(shape, helper.tensor_dtype_to_np_dtype(tensor.data_type)))
            _remove_result(body, result.name)
            result.CopyFrom(helper.make_tensor_value_info(f"{filled}/{side}", tensor.data_type, shape))
            body.node.append(helper.make_node("Constant", [], [result.name], value=stand_in))
            loose = helper.make_tensor_type_proto(tensor.data_type, [None] * len(shape))
        graph.value_info.append(helper.make_value_info(filled, loose if name in types else onnx.TypeProto()))
        node.output[position] = filled
        outputs.append(name)
    return helper.make_node("If", node.input, outputs, label, **choices)  # type: ignore[arg-type]


def _remove_result(body: onnx.GraphProto, name: str) -> None:
    if any(name in node.input for node in body.node) or sum(value.name == name for value in body.output) > 1:
        return
    for maker in [node for node in body.node if name in node.output]:
        body.node.remove(maker)
    for tensor in [each for each in body.initializer if each.name == name]:
        body.initializer.remove(tensor)
