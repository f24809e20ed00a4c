"""List the weight files that a model names.

This parses the model and loads onnx, so a server never imports it: it runs `python -m` on it, in a child process.
"""

import contextlib
import json
import sys
from pathlib import Path

from onnx import TensorProto

from ep_context import MAX_MODEL_BYTES, ModelError, read_graph, tensors
from ep_context.walk import all_tensors, context_nodes


def external_tensors(model: Path, max_graph_bytes: int = MAX_MODEL_BYTES) -> list[TensorProto]:
    """Return the tensors whose data is in other files. Raises `ModelError` for a file that is no model."""
    skeleton = read_graph(model, max_graph_bytes=max_graph_bytes).skeleton
    # A compiled model is refused as such later, whatever else it lacks.
    return [] if context_nodes(skeleton) else list(filter(tensors.is_external, all_tensors(skeleton)))


def main(model: str, max_graph_bytes: str) -> None:
    """Print, as JSON, the `locations` of the model's weight files, or the `code` and `detail` of an error."""
    locations = set()
    try:
        for tensor in external_tensors(Path(model), int(max_graph_bytes)):
            with contextlib.suppress(ModelError):  # the compile reports a tensor that has no location
                locations.add(tensors.location_of(tensor))
        print(json.dumps({"locations": sorted(locations)}))
    except ModelError as error:
        print(json.dumps({"code": error.code, "detail": error.detail}))


if __name__ == "__main__":
    main(*sys.argv[1:])
