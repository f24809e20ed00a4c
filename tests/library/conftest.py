import time

import onnx
import pytest

from ep_context.compile.messages import PREPARED_MODEL, SOURCE_MODEL
from ep_context.compile.passes import pipeline
from ep_context.compile.verify.survey import Survey
from support import models
from support.models import model, value


@pytest.fixture
def prepare(tmp_path):
    def run(source, **request):
        models.saved(source, tmp_path / "upload")
        defaults = {"files": {}, "samples": {}, "dims": {}, "shapes": {}, "cpu": [], "static_shapes": False}
        defaults["max_tensor_bytes"] = 1 << 34
        run.result = pipeline.run(
            {"folder": str(tmp_path), "model": "upload", "max_graph_bytes": 1 << 26, **defaults, **request}
        )
        return onnx.load(tmp_path / "prepared.onnx", load_external_data=False)

    return run


@pytest.fixture
def survey(tmp_path_factory):
    """Surveys a model as if it were prepared. Its output is the last node's."""

    def of(nodes, constants=(), inputs=None, ranges=None, precision="f32"):
        folder = tmp_path_factory.mktemp("model")
        source = model(
            nodes, constants, inputs or [value("x", (2, 16))], [onnx.ValueInfoProto(name=nodes[-1].output[0])]
        )
        for name in (PREPARED_MODEL, SOURCE_MODEL):
            (folder / name).write_bytes(onnx.shape_inference.infer_shapes(source).SerializeToString())
        plan = {"folder": str(folder), "ranges": ranges or {}, "cpu": [], "repairs": []}
        asked = {
            "generate": True,
            "samples": [],
            "tolerance": 0,
            "arithmetic": "f32",
            "recipe": {"precision": precision},
        }
        limits = {"deadline": time.monotonic() + 1e6, "source_seconds": 1e5}
        return Survey({"model": plan, "prover": "provider", "round": 1, **asked, **limits})

    return of
