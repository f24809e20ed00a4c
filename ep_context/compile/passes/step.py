"""The prepare step: prepare the model, and gather what its report needs."""

from pathlib import Path

import onnx

from ep_context.compile.graph.quantisation import separate_quantised_constants
from ep_context.compile.messages import PREPARED_MODEL, Identified, PrepareRequest
from ep_context.compile.passes import pipeline
from ep_context.compile.passes.float_reference import prepare_reference


def run(request: PrepareRequest) -> Identified:
    """Return the prepared model's description, with the source's digests. Raises `ModelError` for a faulty input."""
    folder = Path(request["folder"])
    prepared = pipeline.run(request)
    model = onnx.load(folder / PREPARED_MODEL, load_external_data=False)
    if separate_quantised_constants(model.graph):
        (folder / PREPARED_MODEL).write_bytes(model.SerializeToString())
    if "reference" in request:
        prepare_reference(request, model.graph)
    return prepared
