"""Read the weight files that a model names, and its inputs.

This parses the model and loads onnx, so a server never imports it: it runs `python -m` on it, in a child process.
"""

import contextlib
import json
import sys
from pathlib import Path

from onnx import ModelProto, TensorProto

from ep_context import MAX_MODEL_BYTES, ModelError, read_graph, tensors
from ep_context.signature import true_inputs
from ep_context.walk import all_tensors, context_nodes
from epcache_base.sandbox import confine


def external_tensors(model: Path, max_graph_bytes: int = MAX_MODEL_BYTES) -> list[TensorProto]:
    """Return the tensors whose data is in other files. Raises `ModelError` for a file that is no model."""
    return _external(read_graph(model, max_graph_bytes=max_graph_bytes).skeleton)


def main(policy: str, max_graph_bytes: str, *models: str) -> None:
    """Print the `Outline` of each model as a line of JSON. `policy` is a sandbox's as JSON, or null."""
    if allowed := json.loads(policy):
        allowed["read"] += models
        confine(allowed)
    for model in models:
        try:
            print(json.dumps(_outline(read_graph(Path(model), max_graph_bytes=int(max_graph_bytes)).skeleton)))
        except ModelError as error:
            print(json.dumps({"error": [error.code, error.detail]}))


def _external(skeleton: ModelProto) -> list[TensorProto]:
    # A compiled model is refused as such later, whatever else it lacks.
    return [] if context_nodes(skeleton) else list(filter(tensors.is_external, all_tensors(skeleton)))


def _outline(skeleton: ModelProto) -> dict[str, list[str]]:
    locations = set()
    for tensor in _external(skeleton):
        with contextlib.suppress(ModelError):  # the compile reports a tensor that has no location
            locations.add(tensors.location_of(tensor))
    inputs = true_inputs(skeleton.graph)
    required = {value.name for value in inputs}
    # Before version 4, every weight is an input too, and none can be fed.
    optional = [value for value in skeleton.graph.input if value.name not in required and skeleton.ir_version >= 4]
    spelled = {dim.dim_param for value in inputs for dim in value.type.tensor_type.shape.dim}
    # protobuf gives bytes for a name that is not UTF-8, which no request can spell.
    dims = sorted(name for name in spelled if name and isinstance(name, str))
    return {
        "weights": sorted(locations),
        "inputs": [value.name for value in inputs if isinstance(value.name, str)],
        "optional_inputs": [value.name for value in optional if isinstance(value.name, str)],
        "dims": dims,
    }


if __name__ == "__main__":
    main(*sys.argv[1:])
