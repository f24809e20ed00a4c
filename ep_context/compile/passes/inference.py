"""Fold a model without trusting a declared or an inferred shape that the CPU provider contradicts."""

import itertools
import math
from collections.abc import Collection
from pathlib import Path

import onnx
from onnx import helper

from ep_context import attributes
from ep_context.compile.graph.cutting import Cutter
from ep_context.compile.inputs.capture import probe_of, run_on_generated_inputs, shape_name
from ep_context.compile.inputs.generation import InputGenerator
from ep_context.compile.passes.declared_sizes import declare, free_declared_sizes
from ep_context.compile.passes.folding import fold
from ep_context.signature import Shape, is_static, shape_of, value_types
from ep_context.walk import all_nodes, values_read

Corrections = dict[str, onnx.TypeProto]
"""The true types of values whose inferred ones are wrong."""

_MAX_CORRECTIONS = 32
_MAX_FOLDS = 64


def fold_with_true_shapes(model: onnx.ModelProto, folder: Path, limit: int) -> tuple[onnx.ModelProto, Corrections]:
    """Return the folded model, and what a later fold has to be told.

    A declared size is kept only if inference or a run on the CPU bears it out, and a run decides where the two
    conflict. The user's samples play no part. `limit` is for the bytes of one value.
    """
    declared = free_declared_sizes(model)
    folded, corrections = _fold_and_type(model, folder, limit), Corrections()
    types = value_types(folded.graph)
    outputs = [value for value in model.graph.output if value.name in declared]
    conflicting = [value for value in outputs if _conflict(declared[value.name], shape_of(types[value.name]))]
    suspects = [value.name for value in conflicting]
    suspects += [node.output[0] for node in model.graph.node if _rounds_sizes(node)]
    if misranked := [value for value in conflicting if not _has_rank(types[value.name], declared[value.name])]:
        for value in misranked:
            value.type.tensor_type.ClearField("shape")
        folded = _fold_and_type(model, folder, limit)
        types = value_types(folded.graph)
    free = {size for value in model.graph.input for size in shape_of(value.type) or [] if isinstance(size, str)}
    unconfirmed = {name: shape for name, shape in declared.items() if name in types and _adds(shape, types[name], free)}
    if not (suspects or unconfirmed):
        return folded, corrections
    # Where the caller feeds axes or sizes, a declared size says which are meant, so no run can refute it.
    doubted = () if InputGenerator(model).has_arguments else unconfirmed
    real = _real_shapes(model, suspects, doubted, types, folder)
    # Each wrong shape makes those after it wrong, so only the first is corrected at a time.
    while len(corrections) < _MAX_CORRECTIONS:
        found = _first_wrong(value_types(folded.graph), real, corrections)
        if not found:
            break
        corrections |= found
        folded = _fold_and_type(model, folder, limit, corrections)
    types = value_types(folded.graph)
    confirmed = {
        name: _confirmed(shape, shape_of(types[name]), real.get(name, []))
        for name, shape in unconfirmed.items()
        if name in types and all(len(seen) == len(shape) for seen in real.get(name, []))
    }
    confirmed = {name: shape for name, shape in confirmed.items() if _adds(shape, types[name], free)}
    declare(folded.graph, confirmed, types)
    if any(not confirmed.keys().isdisjoint(values_read(node)) for node in folded.graph.node):
        folded = _fold_and_type(folded, folder, limit, corrections)
    return folded, corrections


def _fold_and_type(
    model: onnx.ModelProto, folder: Path, limit: int, corrections: Corrections | None = None
) -> onnx.ModelProto:
    """Fold, and fold again for as long as that leaves values without a type, or lifts a branch.

    ONNX Runtime lists no types for the nodes that it adds: an operator's definition, where it has no kernel, and the
    branch of an `If` whose condition is constant. The conditions inside that branch may depend on those types.
    """
    for _ in range(_MAX_FOLDS):
        folded = fold(model, folder, limit, corrections)
        known = {name for node in model.graph.node for name in node.output} | value_types(folded.graph).keys()
        has_untyped = any(node.output[0] not in known for node in folded.graph.node if node.output)
        ifs = _count_ifs(folded)
        if not ((ifs and (_fold_counts(folded.graph) or ifs < _count_ifs(model))) or has_untyped):
            break
        model = folded
    return folded


def _fold_counts(graph: onnx.GraphProto) -> bool:
    """Make a constant of each `Size` of a fixed shape, as ONNX Runtime does for `Shape` alone. Returns whether any."""
    types, is_changed = value_types(graph), False
    for node in graph.node:
        if node.op_type == "Size" and not node.domain and node.input[0] in types and is_static(types[node.input[0]]):
            count = math.prod(dim.dim_value for dim in types[node.input[0]].tensor_type.shape.dim)
            tensor = helper.make_tensor("", onnx.TensorProto.INT64, [], [count])
            node.CopyFrom(helper.make_node("Constant", [], node.output, node.name, value=tensor))
            is_changed = True
    return is_changed


def _count_ifs(model: onnx.ModelProto) -> int:
    return sum(node.op_type == "If" for node in all_nodes(model))


def _has_rank(value_type: onnx.TypeProto, shape: Shape) -> bool:
    return value_type.tensor_type.HasField("shape") and len(value_type.tensor_type.shape.dim) == len(shape)


def _conflict(declared: Shape, inferred: Shape | None) -> bool:
    """Return whether both cannot be true. Where their ranks differ, ONNX Runtime has left no shape."""
    if inferred is None or len(declared) != len(inferred):
        return True
    pairs = zip(declared, inferred, strict=True)
    return any(isinstance(old, int) and isinstance(new, int) and old != new for old, new in pairs)


def _adds(declared: Shape, inferred: onnx.TypeProto, free: Collection[str]) -> bool:
    """Return whether a size is declared that inference does not know, and does not trace to an input's `free` one."""
    known = shape_of(inferred)
    if not inferred.HasField("tensor_type") or (known is not None and len(known) != len(declared)):
        return False
    pairs = itertools.zip_longest(declared, known or [])
    return any(isinstance(old, int) and not isinstance(new, int) and new not in free for old, new in pairs)


def _confirmed(declared: Shape, inferred: Shape | None, seen: list[list[int]]) -> Shape:
    """Return the inferred shape with each declared size that no run contradicts."""
    known = inferred if inferred is not None and len(inferred) == len(declared) else [None] * len(declared)
    return [
        old if isinstance(old, int) and not isinstance(new, int) and set(sizes) <= {old} else new
        for old, new, *sizes in zip(declared, known, *seen, strict=True)
    ]


def _rounds_sizes(node: onnx.NodeProto) -> bool:
    """Return whether the node has a window whose last position inference and the CPU's kernels may round apart."""
    return bool(attributes.integer(node, "ceil_mode", 0)) or attributes.text(node, "auto_pad").startswith("SAME")


def _real_shapes(
    model: onnx.ModelProto, suspects: list[str], others: Collection[str], types: dict[str, onnx.TypeProto], folder: Path
) -> dict[str, list[list[int]]]:
    """Return the shapes, in each run, of the tensors that lead up to `suspects`, in the graph's order, and `others`."""
    cutter = Cutter(model)
    nodes = cutter.with_ancestors([cutter.maker[name] for name in suspects if name in cutter.maker])
    made = (name for index in nodes for name in cutter.nodes[index].output)
    names = [name for name in made if name in types and shape_of(types[name]) is not None]
    names = list(dict.fromkeys([*names, *(name for name in others if name in cutter.maker)]))
    runs = run_on_generated_inputs(probe_of(cutter, (), names), folder) if names else []
    return {name: [run[shape_name(name)].tolist() for run in runs] for name in names if runs}


def _first_wrong(types: dict[str, onnx.TypeProto], real: dict[str, list[list[int]]], known: Corrections) -> Corrections:
    for name, seen in real.items():
        inferred = shape_of(types[name]) if name in types and name not in known else None
        if inferred is None or any(len(shape) != len(inferred) for shape in seen):
            continue
        true = [
            size if not isinstance(size, int) else sizes[0] if len(set(sizes)) == 1 else None
            for size, *sizes in zip(inferred, *seen, strict=True)
        ]
        if true != inferred:
            return {name: helper.make_tensor_type_proto(types[name].tensor_type.elem_type, true)}
    return {}
