import time

import onnx
import pytest

from ep_context.compile.inputs.stated_values import StatedInputs
from ep_context.compile.messages import PREPARED_MODEL, SOURCE_MODEL
from ep_context.compile.passes import step
from ep_context.compile.verify.survey import Survey
from epcache.domain.preparations import preparation_of
from support import models
from support.catalogs import cpu, plan
from support.models import model, value


@pytest.fixture
def prepare(tmp_path):
    """Runs the prepare step. A keyword is an option, or else a field of the step's request."""

    def run(source, folder=tmp_path, **asked):
        models.saved(source, folder / "upload")
        request = preparation_of(plan().build) | {"folder": str(folder), "model": "upload", "static_shapes": False}
        request |= {"max_graph_bytes": 1 << 26, "max_tensor_bytes": 1 << 34}
        for name, given in asked.items():
            (request["options"] if name in request["options"] else request)[name] = given
        run.result = step.run(request)
        return onnx.load(folder / PREPARED_MODEL, load_external_data=False)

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
        StatedInputs([], ranges or {}, {}).write(folder)
        planned = {"folder": str(folder), "cpu": [], "repairs": []}
        asked = {
            "generate": True,
            "samples": [],
            "tolerance": 0,
            "arithmetic": "f32",
            "recipe": {"precision": precision, "target": cpu()},
        }
        limits = {"deadline": time.monotonic() + 1e6, "source_seconds": 1e5}
        return Survey({"model": planned, "prover": "provider", "round": 1, **asked, **limits})

    return of
