import onnx
import pytest

from ep_context.compile.prepare import pipeline
from support import models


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
