"""The prepare step: the passes in their order, from the uploaded files to `source.onnx` and `prepared.onnx`."""

from pathlib import Path
from typing import Literal

import onnx
from onnx import TensorProto

from ep_context import tensors
from ep_context.compile.graph.names import shortened
from ep_context.compile.graph.operators import is_quantised
from ep_context.compile.inputs.samples import read_samples
from ep_context.compile.messages import PREPARED_MODEL, Identified, PrepareRequest, Weight
from ep_context.compile.passes.decoder.split import kept_on_cpu, split_decoder
from ep_context.compile.passes.draft import Changes, Draft, Pass
from ep_context.compile.passes.padding.proof import prove_padding
from ep_context.compile.passes.source.digests import WeightDigests, content_digest, identify
from ep_context.compile.passes.source.float_reference import prepare_reference
from ep_context.compile.passes.source.limits import sizes_of
from ep_context.compile.passes.source.reader import drop_documentation, read_source
from ep_context.compile.passes.source.selection import Selection
from ep_context.compile.passes.transforms import branches, draws, flat_graph, folding, inputs, weights
from ep_context.signature import true_inputs, value_types
from ep_context.walk import all_nodes


def take_digest(draft: Draft) -> None:
    """Name the model as it is now, for the artifact's key. Earlier passes must give the same bytes each time."""
    draft.digest = content_digest(draft.proto, draft.weights)


PASSES: list[Pass] = [
    split_decoder,
    flat_graph.drop_inferable_types,
    inputs.settle_inputs,  # the proof compares with the model as this leaves it, and so checks all that follow
    flat_graph.flatten,
    flat_graph.share_constants,
    flat_graph.merge_duplicate_nodes,
    flat_graph.drop_inferable_types,
    take_digest,
    prove_padding,
    folding.fold_constants,  # its order of nodes differs from one process to the next
    weights.fold_views,
    branches.separate_empty_results,
    draws.detach_draws,
    weights.separate_quantised_constants,
]


def run(request: PrepareRequest) -> Identified:
    """Write the source and its prepared form into the request's folder, and return the digests and what changed.

    Raises `ModelError` if the model, its weights, the options, the samples or the reference are at fault.
    """
    draft, files_read = open_draft(request)
    folder, model = draft.folder, draft.proto
    documentation_bytes = drop_documentation(model)
    as_sent, nodes_before = model.SerializeToString(), _count_nodes(model)
    selection = Selection(model, kept_on_cpu(draft))
    del model  # so that it is freed once a pass has replaced it

    changes: Changes = {}
    for each in PASSES:
        changes |= each(draft) or {}

    model = draft.proto
    (folder / PREPARED_MODEL).write_bytes(model.SerializeToString())
    read_samples(folder, request["samples"], true_inputs(model.graph))  # refuse bad ones before compiling
    on_cpu = selection.ids_in(model.graph)
    if "reference" in request:
        prepare_reference(request, model.graph)
    return {
        "digest": draft.digest,
        "identity": identify(onnx.ModelProto.FromString(as_sent), draft.weights),
        "sizes": sizes_of(model),
        "largest_weight": _largest_weight(model.graph),
        "suits_every_target": draft.suits_every_target,
        "files_read": files_read,
        "arithmetic": _arithmetic(model),
        "cpu": on_cpu,
        "changes": {
            "nodes_before": nodes_before,
            "nodes_after": _count_nodes(model),
            **changes,
            "documentation_bytes_dropped": documentation_bytes,
        },
    }


def open_draft(request: PrepareRequest) -> tuple[Draft, list[str]]:
    """Return the request's model before any pass, and which of its files it reads."""
    folder, limits = Path(request["folder"]), (request["max_graph_bytes"], request["max_tensor_bytes"])
    model, files_read = read_source(folder, request["model"], request["files"], *limits)
    draft = Draft(model, request, WeightDigests(folder))
    draft.weights.start(model)
    return draft, files_read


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
