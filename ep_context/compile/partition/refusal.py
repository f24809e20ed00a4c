"""Refuse a result in which next to nothing is compiled, and name only the ways out that can work."""

import math
from collections.abc import Iterator, Sequence

import onnx
from onnx import numpy_helper
from onnx.shape_inference import infer_shapes

from ep_context import tensors
from ep_context.compile.backends.interface import Backend
from ep_context.compile.graph.cutter import Cutter
from ep_context.compile.graph.names import first_few, node_id
from ep_context.compile.graph.operators import is_quantised
from ep_context.compile.graph.shapes import all_types
from ep_context.compile.graph.tiny_model import tiny_model
from ep_context.compile.messages import CpuOperator, ModelPlan
from ep_context.compile.partition.builder import Builder
from ep_context.compile.partition.origins import Coverage
from ep_context.compile.partition.placement import INDEPENDENT
from ep_context.signature import is_static, shape_of
from ep_context.walk import all_nodes
from epcache_base.problems import ModelError

_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")


def nothing_compiled(
    builder: Builder, backend: Backend, plan: ModelPlan, coverage: Coverage, left: Sequence[CpuOperator]
) -> ModelError:
    """Return the refusal of a result that has no partition, or whose partitions do next to none of the work."""
    by_reason: dict[str | None, list[str]] = {}
    for each in left:
        by_reason.setdefault(each["reason"], []).append(each["operator"])
    groups = (f"{first_few(names, room=60)} ({reason})" for reason, names in by_reason.items())
    what = "Less than 1% of the model's arithmetic" if builder.has_partitions else "No node of the model"
    ways = "; or ".join([*_ways_out(builder, backend, plan, coverage), "run the source as it is"])
    return ModelError(
        "nothing_compiled",
        f"{what} was compiled for {backend.recipe['target']['name']}. "
        f"Left on the CPU: {first_few(groups, '; ', room=400) or 'no node at all'}. {ways[0].upper()}{ways[1:]}.",
    )


def _ways_out(builder: Builder, backend: Backend, plan: ModelPlan, coverage: Coverage) -> Iterator[str]:
    source, placement = builder.source, builder.placement
    # Freeing a node that does next to nothing would only lead to the next refusal.
    heaviest = max((work.operations for work in coverage.on_cpu.values()), default=0)
    weighty = {index for index, work in coverage.on_cpu.items() if work.operations * 100 >= heaviest}
    asked = set(plan["cpu"])
    wrong = {each["output"] for each in plan["repairs"] if each["action"] == "kept_on_cpu"}
    stuck = sorted(weighty if builder.has_partitions else coverage.on_cpu)
    stuck = [index for index in stuck if index not in source.constant and placement.on_cpu.get(index) != INDEPENDENT]
    if any(node_id(source.nodes[index]) in asked for index in stuck):
        yield "keep fewer nodes on the CPU (cpu)"
    stuck = [index for index in stuck if node_id(source.nodes[index]) not in asked]
    branches = [index for index in stuck if source.nodes[index].op_type == "If" and index in weighty]
    if fixes := [fix for index in branches for fix in _fixes(source, source.nodes[index].input[0])]:
        flags = first_few((f"--fix {fix}" for fix in fixes), " ")
        yield f"fix the input that chooses the branch to the value that you feed it, as in {flags}"
    is_free = any(each.type.HasField("tensor_type") and not is_static(each.type) for each in source.model.graph.input)
    if is_free and any(map(placement.may_turn_on_shapes, stuck)):
        yield "fix the shapes (dim, shape)"
    if any(node_id(source.nodes[index]) in wrong for index in stuck):
        yield "if the model never gets the values that a node is wrong on, give real inputs (samples) or ranges (range)"
    if any(index not in placement.on_cpu for index in stuck) and _needs_quantising(source.model, backend):
        yield "quantise the model, as this target takes no other"
    if stuck:
        yield "choose another target"


def _fixes(source: Cutter, condition: str) -> list[str]:
    """Return `NAME=VALUE` for each input that decides `condition`; nothing unless all of them are scalars."""
    nodes = source.with_ancestors([source.maker[condition]] if condition in source.maker else [])
    read = {condition, *(name for index in nodes for name in source.reads[index])}
    inputs = [each for each in source.model.graph.input if each.name in read]
    if not all(is_static(each.type) and set(shape_of(each.type) or []) <= {1} for each in inputs):
        return []
    carried = {each.name: each.name for each in inputs}
    values = {each.name: "true" for each in inputs if each.type.tensor_type.elem_type == onnx.TensorProto.BOOL}
    for node in (source.nodes[index] for index in nodes):
        name = next((carried[each] for each in node.input if each in carried), None)
        constant = next((source.weights[each] for each in node.input if each in source.weights), None)
        if name and node.op_type in ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Gather"):
            carried[node.output[0]] = name
        elif name and node.op_type in _COMPARISONS and constant and _is_scalar(constant):
            values.setdefault(name, str(numpy_helper.to_array(constant).reshape(())[()]))
    return [f"{each.name}={values.get(each.name, 'VALUE')}" for each in inputs]


def _is_scalar(tensor: onnx.TensorProto) -> bool:
    return math.prod(tensor.dims) == 1 and not tensors.is_external(tensor)


def _needs_quantising(model: onnx.ModelProto, backend: Backend) -> bool:
    """Return whether the model is in floats, and the target takes a quantised layer but not the same in floats."""
    if any(map(is_quantised, all_nodes(model))):
        return False
    in_floats, quantised = (onnx.load_from_string(tiny_model(quantised=each)) for each in (False, True))
    # A provider may leave the first and the last node, which convert floats, to the CPU.
    inner = Cutter(quantised).submodel(range(1, len(quantised.graph.node) - 1), all_types(infer_shapes(quantised)))
    return not backend.takes(in_floats) and backend.takes(inner)
