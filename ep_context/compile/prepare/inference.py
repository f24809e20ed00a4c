"""Fold a model without trusting an inferred shape that the CPU provider contradicts."""

from pathlib import Path

import onnx
from onnx import helper

from ep_context import attributes
from ep_context.compile.capture import probe_of, run_on_generated_inputs, shape_name
from ep_context.compile.cutting import Cutter
from ep_context.compile.prepare.folding import fold
from ep_context.signature import shape_of, value_types

Corrections = dict[str, onnx.TypeProto]
"""The true types of values whose inferred ones are wrong."""

_MAX_CORRECTIONS = 32


def fold_with_true_shapes(model: onnx.ModelProto, folder: Path, limit: int) -> tuple[onnx.ModelProto, Corrections]:
    """Return the folded model, and what a later fold has to be told.

    Where a declared shape and an inferred one conflict, a run on the CPU decides. The user's samples play no part.
    `limit` is for the bytes of one value.
    """
    folded, corrections = _fold_and_type(model, folder, limit), Corrections()
    pairs = zip(model.graph.output, folded.graph.output, strict=True)
    conflicting = [old.name for old, new in pairs if _lost_sizes(old, new)]
    suspects = conflicting + [node.output[0] for node in model.graph.node if _rounds_sizes(node)]
    if not suspects:
        return folded, corrections
    for value in (each for each in model.graph.output if each.name in conflicting):
        value.type.tensor_type.ClearField("shape")
    folded = fold(model, folder, limit)
    real = _real_shapes(model, suspects, value_types(folded.graph), folder)
    # Each wrong shape makes those after it wrong, so only the first is corrected at a time.
    while len(corrections) < _MAX_CORRECTIONS:
        found = _first_wrong(value_types(folded.graph), real, corrections)
        if not found:
            break
        corrections |= found
        folded = fold(model, folder, limit, corrections)
    return folded, corrections


def _fold_and_type(model: onnx.ModelProto, folder: Path, limit: int) -> onnx.ModelProto:
    """Fold, and fold again if that left values without a type.

    ONNX Runtime replaces an operator that it has no kernel for by its definition, and lists no types for that.
    """
    folded = fold(model, folder, limit)
    known = {name for node in model.graph.node for name in node.output} | value_types(folded.graph).keys()
    has_untyped = any(node.output[0] not in known for node in folded.graph.node if node.output)
    return fold(folded, folder, limit) if has_untyped else folded


def _lost_sizes(declared: onnx.ValueInfoProto, merged: onnx.ValueInfoProto) -> bool:
    """Return whether folding dropped a declared size.

    Where the two shapes conflict, ONNX Runtime keeps only what they have in common.
    """
    before, after = shape_of(declared.type), shape_of(merged.type)
    if before is None or after is None or len(before) != len(after):
        return before is not None
    return any(isinstance(old, int) and old != new for old, new in zip(before, after, strict=True))


def _rounds_sizes(node: onnx.NodeProto) -> bool:
    """Return whether the node has a window whose last position inference and the CPU's kernels may round apart."""
    return bool(attributes.integer(node, "ceil_mode", 0)) or attributes.text(node, "auto_pad").startswith("SAME")


def _real_shapes(
    model: onnx.ModelProto, suspects: list[str], types: dict[str, onnx.TypeProto], folder: Path
) -> dict[str, list[list[int]]]:
    """Return the shapes, in each run, of the tensors that lead up to `suspects`, in the graph's order."""
    cutter = Cutter(model)
    nodes = cutter.with_ancestors([cutter.maker[name] for name in suspects if name in cutter.maker])
    made = (name for index in nodes for name in cutter.nodes[index].output)
    names = [name for name in made if name in types and shape_of(types[name]) is not None]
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
