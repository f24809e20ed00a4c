"""Fit a prepared model to its vendor: carry repairs out, and take apart the fused nodes that it refuses."""

from collections.abc import Collection, Iterable, Mapping

import onnx

from ep_context.compile.backends.interface import Backend
from ep_context.compile.graph.cutter import Cutter
from ep_context.compile.graph.names import EMPTY_CHOICE, IN_PLACE, node_id, node_label
from ep_context.compile.graph.operators import has_generator, is_quantised
from ep_context.compile.graph.shapes import FLOATS, all_types, element_of
from ep_context.compile.messages import ModelPlan, Repair
from ep_context.compile.rewrites.rules import FUSED_OPERATORS, rewrite_nodes
from ep_context.signature import describe_type, shape_of
from ep_context.walk import operator_name

_DRAWS = "it draws random numbers, which a vendor may draw from another distribution"


def repair_for(node: onnx.NodeProto, error: str, *, rewritten: bool) -> Repair:
    """Return the record that `node` is rewritten, or else kept on the CPU, because of `error`."""
    return {
        "node": node_label(node),
        "output": node_id(node),
        "operator": operator_name(node),
        "error": error,
        "action": "rewritten" if rewritten else "kept_on_cpu",
    }


def apply_plan(
    model: onnx.ModelProto, plan: ModelPlan, backend: Backend, faults: Mapping[int, str] | None = None
) -> dict[str, str]:
    """Rewrite nodes of `model` in place. Returns why each node that must stay on the CPU does, by its id.

    `faults` are the backend's known faults of `model`, if the caller has them. They hold unless a node is rewritten.
    """
    on_cpu = dict.fromkeys(plan["cpu"], "the request keeps it there")
    for repair in plan["repairs"]:
        if repair["action"] == "kept_on_cpu":
            on_cpu[repair["output"]] = f"when {repair['node']!r} is compiled, {repair['error']}"
    rewritten = {repair["output"] for repair in plan["repairs"]}
    if not backend.updates_caches_in_place:
        rewritten.update(node_id(node) for node in model.graph.node if node.name.endswith(IN_PLACE))
    if rewrite_nodes(model, rewritten - on_cpu.keys()) or faults is None:
        faults = backend.known_faults(model)
    known = {node_id(model.graph.node[index]): reason for index, reason in faults.items()}
    choices = (node for node in model.graph.node if node.name.endswith(EMPTY_CHOICE))
    known |= dict.fromkeys(map(node_id, choices), "it only chooses an empty result, which the plugin cannot return")
    known |= dict.fromkeys((node_id(node) for node in model.graph.node if has_generator(node)), _DRAWS)
    if not backend.has_floats:
        known |= dict.fromkeys(float_nodes(model), "it is float or leads to a float node, and the NPU has no float16")
    return known | on_cpu


def float_nodes(model: onnx.ModelProto) -> list[str]:
    """Return the ids of the nodes that read or make floats other than by a quantised model's conversions.

    What those need before any value is quantised is among them, or it would be a partition of its own.
    """
    cutter, types = Cutter(model), all_types(model)

    def are_all(indices: Iterable[int], operator: str) -> bool:
        return all(index >= 0 and cutter.nodes[index].op_type == operator for index in indices)

    found, quantised = set[int](), set[str]()
    for index, node in enumerate(cutter.nodes):
        read = [name for name in node.input if element_of(name, types) in FLOATS and name not in cutter.weights]
        made = [name for name in node.output if element_of(name, types) in FLOATS]
        makers = (cutter.maker.get(name, -1) for name in read)
        readers = (each for name in made for each in cutter.readers.get(name) or [-1])
        is_integer = (
            are_all(makers, "DequantizeLinear") and are_all(readers, "QuantizeLinear") and bool(read or not made)
        )
        if not (is_integer or is_quantised(node) or index in cutter.constant):
            found.add(index)
        if is_quantised(node) or not quantised.isdisjoint(cutter.reads[index]):
            quantised.update(node.output)
    early = (index for index in cutter.with_ancestors(found) if quantised.isdisjoint(cutter.nodes[index].output))
    return [node_id(cutter.nodes[index]) for index in sorted(found.union(early) - cutter.constant)]


def unfuse_refused(model: onnx.ModelProto, backend: Backend, on_cpu: Collection[str]) -> onnx.ModelProto:
    """Return `model`, or a copy in which such nodes are rewritten, apart from those whose ids are `on_cpu`.

    They would cut the model at every layer. One node of each kind is offered alone, and its kind is rewritten only
    if the vendor takes all of the rewrite.
    """
    fused = [
        index
        for index, node in enumerate(model.graph.node)
        if operator_name(node) in FUSED_OPERATORS and node_id(node) not in on_cpu
    ]
    if not fused:
        return model
    cutter, types = Cutter(model), all_types(model)
    kinds: dict[str, list[int]] = {}
    for index in fused:
        kinds.setdefault(_kind(cutter, index, types), []).append(index)
    refused = [index for alike in kinds.values() if _gains(cutter, alike[0], types, backend) for index in alike]
    if not refused:
        return model
    operators = sorted({operator_name(cutter.nodes[index]) for index in refused})
    print(f"Rewriting {len(refused)} nodes that {backend.vendor} does not take: {', '.join(operators)}")
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    rewrite_nodes(copy, {node_id(cutter.nodes[index]) for index in refused})
    return copy


def _kind(cutter: Cutter, index: int, types: Mapping[str, onnx.TypeProto]) -> str:
    node = cutter.nodes[index]
    values = [(name in cutter.weights, name in types and describe_type(types[name])) for name in node.input]
    attributes = sorted(each.SerializeToString(deterministic=True) for each in node.attribute)
    return repr([operator_name(node), attributes, values, list(map(bool, node.output))])


def _gains(cutter: Cutter, index: int, types: Mapping[str, onnx.TypeProto], backend: Backend) -> bool:
    """Return whether the vendor refuses the node, and takes its rewrite."""
    alone, rewritten = (cutter.submodel([index], types) for _ in range(2))
    if index in cutter.constant or any(shape_of(value.type) is None for value in alone.graph.input):
        return False
    has_rewrite = rewrite_nodes(rewritten, {node_id(cutter.nodes[index])})
    return has_rewrite and not backend.takes(alone) and backend.takes(rewritten)
