"""Fold constants and infer types with ONNX Runtime, which never sees the large weights."""

import secrets
from collections.abc import Mapping
from pathlib import Path

import onnx
from onnx import helper

from ep_context import tensors
from ep_context.compile.graph.editing import rename_inputs
from ep_context.compile.graph.randomness import active_dropouts
from ep_context.compile.graph.runtime import optimise
from ep_context.compile.passes.expansion import require_bounded_values
from ep_context.compile.passes.source import reference_in_place
from ep_context.reader import read_graph
from ep_context.signature import shape_of
from ep_context.walk import all_nodes, values_read

_UNCORRECTED = "/epcache.uncorrected"


def fold(
    model: onnx.ModelProto, folder: Path, limit: int, corrections: Mapping[str, onnx.TypeProto] | None = None
) -> onnx.ModelProto:
    """Return a copy of `model` after the basic optimisations, with a type for every value that has a known one.

    `corrections` has the true types of values for which inference gives wrong ones. Large weights are declared as
    inputs meanwhile, or folding a Transpose or a Cast of one would copy it. Raises `too_large` if a value would
    have more than `limit` bytes.
    """
    stripped = onnx.ModelProto()
    stripped.CopyFrom(model)
    weights = {tensor.name: tensor for tensor in model.graph.initializer if tensors.is_external(tensor)}
    stripped.graph.ClearField("initializer")
    stripped.graph.initializer.extend(t for t in model.graph.initializer if t.name not in weights)
    stripped.graph.input.extend(helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in weights.values())
    _add_barriers(stripped.graph, corrections or {})
    # ONNX Runtime writes back the types of only those values that were listed.
    listed = {value.name for value in (*stripped.graph.value_info, *stripped.graph.output)}
    for node in stripped.graph.node:
        stripped.graph.value_info.extend(onnx.ValueInfoProto(name=n) for n in node.output if n and n not in listed)

    before, after = (folder / f"{stage}-{secrets.token_hex(4)}.onnx" for stage in ("unfolded", "folded"))
    before.write_bytes(stripped.SerializeToString())
    # ONNX Runtime does not know that these are random: it would merge both kinds, and remove Dropout.
    skipped = ["EliminateDropout"] if active_dropouts(model) else []
    if skipped or any(node.op_type == "Bernoulli" for node in all_nodes(model)):
        skipped.append("CommonSubexpressionElimination")
    # So that many small constants cannot pass the limit together. Those that stay unfolded are counted below.
    each_values_share = limit // (sum(len(node.output) for node in all_nodes(model)) or 1)
    optimise(before, after, skipped, each_values_share or 1)
    before.unlink()
    graph = read_graph(after)
    reference_in_place(graph, folder, lambda location: folder / location)

    folded = onnx.ModelProto(
        ir_version=model.ir_version,
        domain=model.domain,
        model_version=model.model_version,
        metadata_props=model.metadata_props,
        graph=graph.skeleton.graph,
    )
    _remove_barriers(folded.graph)
    folded.graph.name = model.graph.name or "main"
    folded.graph.ClearField("input")
    folded.graph.input.extend(model.graph.input)
    read = {name for node in folded.graph.node for name in values_read(node)}
    read.update(value.name for value in folded.graph.output)
    folded.graph.initializer.extend(tensor for name, tensor in weights.items() if name in read)
    typed = [v for v in folded.graph.value_info if v.name in read and v.type.WhichOneof("value")]
    folded.graph.ClearField("value_info")
    folded.graph.value_info.extend(typed)
    # ONNX Runtime lists every operator set that it knows, which an older runtime would refuse.
    domains = {"", *(node.domain for node in all_nodes(folded))}
    folded.opset_import.extend(opset for opset in graph.skeleton.opset_import if opset.domain in domains)
    require_bounded_values(folded, limit)
    return folded


def _add_barriers(graph: onnx.GraphProto, corrections: Mapping[str, onnx.TypeProto]) -> None:
    """Put a `Reshape` to unknown sizes after each such value. Inference stops there, and goes on from the true type."""
    for index in reversed(range(len(graph.node))):
        for position, name in enumerate(graph.node[index].output):
            if name in corrections:
                graph.node[index].output[position] = raw = name + _UNCORRECTED
                graph.node.insert(index + 1, helper.make_node("Reshape", [raw, f"{raw}/sizes"], [name]))
                rank = len(shape_of(corrections[name]) or [])
                graph.input.append(helper.make_tensor_value_info(f"{raw}/sizes", onnx.TensorProto.INT64, [rank]))
                stated = [value for value in (*graph.output, *graph.value_info) if value.name == name]
                for value in stated or [graph.value_info.add(name=name)]:
                    value.type.CopyFrom(corrections[name])


def _remove_barriers(graph: onnx.GraphProto) -> None:
    barriers = [node for node in graph.node if node.op_type == "Reshape" and _UNCORRECTED in node.input[-1]]
    names = {node.input[0]: node.output[0] for node in barriers}
    for node in barriers:
        graph.node.remove(node)
    if not names:
        return
    for node in graph.node:
        node.output[:] = [names.get(name, name) for name in node.output]
        rename_inputs(node, names)
