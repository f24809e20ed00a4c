"""Fold constants and infer types with ONNX Runtime, which never sees the large weights.

A declared or an inferred shape counts for nothing where the CPU provider contradicts it.
"""

import itertools
import math
import secrets
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import onnx
from onnx import helper

from ep_context import attributes, tensors
from ep_context.compile.graph.cutter import Cutter
from ep_context.compile.graph.names import rename_inputs
from ep_context.compile.graph.operators import active_dropouts
from ep_context.compile.graph.runtime import optimise
from ep_context.compile.graph.shapes import declare, free_declared_sizes
from ep_context.compile.inputs.capture import probe_of, run_on_generated_inputs, shape_name
from ep_context.compile.inputs.generation import InputGenerator
from ep_context.compile.passes.draft import Draft
from ep_context.compile.passes.source.limits import require_bounded_values
from ep_context.compile.passes.source.reader import reference_in_place
from ep_context.reader import read_graph
from ep_context.signature import Shape, is_static, shape_of, value_types
from ep_context.walk import all_nodes, values_read

Corrections = dict[str, onnx.TypeProto]
"""The true types of values whose inferred ones are wrong."""

_MAX_CORRECTIONS = 32
_MAX_FOLDS = 64
_UNCORRECTED = "/epcache.uncorrected"
_CLASSICAL = "ai.onnx.ml"
_LENIENT = ("STFT",)
"""ONNX Runtime takes a signal of two axes, for which ONNX infers nothing."""


def fold_constants(draft: Draft) -> None:
    """Replace the model by a folded one, with a type for every value that has a known one."""
    folder, limit = draft.folder, draft.max_tensor_bytes
    draft.proto, corrections = _fold_with_true_shapes(draft.proto, folder, limit)
    if _observe_ranks(draft.proto, folder):
        draft.proto = _fold(draft.proto, folder, limit, corrections)


def _fold_with_true_shapes(model: onnx.ModelProto, folder: Path, limit: int) -> tuple[onnx.ModelProto, Corrections]:
    """Return the folded model, and what a later fold has to be told.

    A declared size is kept only if inference or a run on the CPU bears it out, and a run decides where the two
    conflict. `limit` is for the bytes of one value.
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
        folded = _fold(model, folder, limit, corrections)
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


def _fold(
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


def _observe_ranks(model: onnx.ModelProto, folder: Path) -> bool:
    """Run the operators that have no shape inference, and give their values a rank. Returns whether any got one.

    Only then can the nodes after them be compiled.
    """
    observer = _Observer(model, folder)
    makers = sorted({observer.cutter.maker[name] for name in observer.unranked})
    if not makers or observer.observe(observer.cutter.with_ancestors(makers)):
        return bool(makers)
    # Some node rejects generated inputs. What follows a value that stays unranked is left on the CPU.
    failed: set[int] = set()
    for maker in makers:
        if not observer.observe([maker]):
            needed = observer.cutter.with_ancestors([maker])
            if not (failed.isdisjoint(needed) and observer.observe(needed)):
                failed.add(maker)
    return len(failed) < len(makers)


class _Observer:
    def __init__(self, model: onnx.ModelProto, folder: Path) -> None:
        self.cutter = Cutter(model)
        self._folder = folder
        self._types = value_types(model.graph)
        inner = {value.name for value in model.graph.value_info if value.type.HasField("tensor_type")}
        self.unranked = {
            name: node
            for node in model.graph.node
            for name in node.output
            if (node.domain or node.op_type in _LENIENT) and name in inner and shape_of(self._types[name]) is None
        }

    def observe(self, nodes: Sequence[int]) -> bool:
        """Run `nodes` on generated inputs, and record the ranks of what they make. Returns whether they ran."""
        types = self._types
        names = [name for index in nodes for name in self.cutter.nodes[index].output if name in self.unranked]
        probe = self.cutter.submodel(nodes, types)
        probe.graph.ClearField("output")
        probe.graph.output.extend(helper.make_value_info(name, types[name]) for name in names)
        runs = run_on_generated_inputs(probe, self._folder)
        for name in names:
            seen = [run[name] for run in runs]
            if len({array.ndim for array in seen}) == 1:
                # The classical operators' sizes follow from their inputs' sizes; another's may follow from data.
                node = self.unranked[name]
                fixed = node.domain == _CLASSICAL and all(n in types and is_static(types[n]) for n in node.input)
                shape = [size if fixed else None for size in seen[0].shape]
                types[name].CopyFrom(helper.make_tensor_type_proto(types[name].tensor_type.elem_type, shape))
        return bool(runs)
