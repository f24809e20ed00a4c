"""The prepare step, from the uploaded files to `source.onnx` and `prepared.onnx`."""

from pathlib import Path
from typing import Literal

import onnx
import onnx_ir as ir
from onnx import TensorProto

from ep_context import tensors
from ep_context.compile.graph.quantisation import is_quantised
from ep_context.compile.graph.wording import shortened
from ep_context.compile.inputs.samples import read_samples
from ep_context.compile.messages import PREPARED_MODEL, SOURCE_MODEL, Identified, PrepareRequest, Weight
from ep_context.compile.passes.branches import separate_empty_results
from ep_context.compile.passes.cleanup import drop_documentation, drop_inferable_types, flatten
from ep_context.compile.passes.digest import WeightDigests, content_digest
from ep_context.compile.passes.draws import detach_draws
from ep_context.compile.passes.expansion import require_bounded_inputs, sizes_of
from ep_context.compile.passes.folding import fold
from ep_context.compile.passes.identity import identify
from ep_context.compile.passes.inference import fold_with_true_shapes
from ep_context.compile.passes.interface import settle_inputs
from ep_context.compile.passes.ranks import observe_ranks
from ep_context.compile.passes.selection import Selection
from ep_context.compile.passes.sharing import merge_duplicate_nodes, share_constants
from ep_context.compile.passes.source import read_source
from ep_context.compile.passes.spelling import respell, restore
from ep_context.compile.passes.views import fold_views
from ep_context.signature import true_inputs, value_types
from ep_context.walk import all_nodes


def run(request: PrepareRequest) -> Identified:
    """Write the source and its prepared form into the request's folder, and return the digest and what changed.

    Raises `ModelError` if the model, its weights, the shapes or the samples are at fault.
    """
    folder = Path(request["folder"])
    limit = request["max_tensor_bytes"]
    model, files_read = read_source(folder, request["model"], request["files"], request["max_graph_bytes"], limit)
    documentation_bytes = drop_documentation(model)
    as_sent = model.SerializeToString()
    selection = Selection(model, request["cpu"])
    nodes_before, functions = _count_nodes(model), len(model.functions)
    drop_inferable_types(model)
    interface = settle_inputs(model, request)
    # The proof compares with this, so it checks everything below as well as the compiler.
    (folder / SOURCE_MODEL).write_bytes(interface.source)
    interface.stated.write(folder)
    require_bounded_inputs(true_inputs(model.graph), limit)
    read_samples(folder, request["samples"], true_inputs(model.graph))  # refuse bad ones before compiling

    digests = WeightDigests(folder)
    digests.start(model)
    respell(model)
    flat = flatten(model)
    constants_shared = share_constants(flat, digests)
    nodes_merged = merge_duplicate_nodes(flat)
    model = ir.to_proto(flat)
    del flat
    restore(model)
    drop_inferable_types(model)
    # Taken before folding, whose order of nodes differs from one process to the next.
    digest = content_digest(model, digests)

    model, corrections = fold_with_true_shapes(model, folder, limit)
    if observe_ranks(model, folder):
        model = fold(model, folder, limit, corrections)
    fold_views(model.graph)
    separate_empty_results(model.graph)
    detach_draws(model.graph)
    (folder / PREPARED_MODEL).write_bytes(model.SerializeToString())
    return {
        "digest": digest,
        "identity": identify(onnx.ModelProto.FromString(as_sent), digests),
        "sizes": sizes_of(model),
        "largest_weight": _largest_weight(model.graph),
        "suits_every_target": interface.suits_every_target,
        "files_read": files_read,
        "arithmetic": _arithmetic(model),
        "cpu": selection.ids_in(model.graph),
        "changes": {
            "nodes_before": nodes_before,
            "nodes_after": _count_nodes(model),
            "shapes_fixed": interface.shapes_fixed,
            "inputs_made_constant": interface.weights,
            "functions_inlined": functions,
            "constants_shared": constants_shared,
            "nodes_merged": nodes_merged,
            "documentation_bytes_dropped": documentation_bytes,
        },
    }


def _count_nodes(model: onnx.ModelProto) -> int:
    return sum(1 for _ in all_nodes(model))


def _largest_weight(graph: onnx.GraphProto) -> Weight:
    weights = (Weight(name=shortened(tensor.name), size=tensors.byte_size(tensor)) for tensor in graph.initializer)
    return max(weights, key=lambda weight: weight["size"], default=Weight(name="", size=0))


def _arithmetic(model: onnx.ModelProto) -> Literal["f32", "bf16", "f16", "quantised"]:
    if any(map(is_quantised, all_nodes(model))):
        return "quantised"
    elements = {value.tensor_type.elem_type for value in value_types(model.graph).values()}
    if TensorProto.BFLOAT16 in elements:
        return "bf16"
    return "f16" if TensorProto.FLOAT16 in elements else "f32"
