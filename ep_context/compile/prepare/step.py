"""The prepare step: prepare the model, and gather what its report needs."""

from pathlib import Path

import onnx

from ep_context.compile.messages import SOURCE_MODEL, Identified, PrepareRequest
from ep_context.compile.prepare import pipeline
from ep_context.compile.prepare.digest import WeightDigests
from ep_context.compile.prepare.identity import identify


def run(request: PrepareRequest) -> Identified:
    """Return the prepared model's description, with the source's digests. Raises `ModelError` for a faulty input."""
    folder = Path(request["folder"])
    prepared = pipeline.run(request)
    source = onnx.load(folder / SOURCE_MODEL, load_external_data=False)
    return {**prepared, "identity": identify(source, WeightDigests(folder))}
