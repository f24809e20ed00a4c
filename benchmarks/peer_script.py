"""What one would write without epcache: `WAY MODEL OUTPUT OPTIONS`. It says when its imports are done, and waits."""

import json
import os
import sys
from typing import Any

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
way, model, output = sys.argv[1:4]
asked = json.loads(sys.argv[4])
F32 = {"INFERENCE_PRECISION_HINT": "f32"}


def imported() -> None:
    print("ready", flush=True)
    sys.stdin.readline()


def with_plugin() -> tuple[Any, Any]:
    import onnxruntime as ort

    if asked["target"].startswith("qnn"):
        import onnxruntime_qnn as plugin

        chosen = {"backend_path": plugin.get_qnn_htp_path(), "htp_arch": "73", "soc_model": "43"}
    else:
        import onnxruntime_ep_openvino as plugin

        chosen = {"load_config": json.dumps({"CPU": F32})}
    platform = asked["target"].partition("openvino-npu-")[2] or None
    ort.register_execution_provider_library(
        plugin.get_ep_name() + ".virtual" * bool(platform), plugin.get_library_path()
    )
    own = [each for each in ort.get_ep_devices() if each.ep_name == plugin.get_ep_name()]
    device = next(each for each in own if each.ep_metadata.get("npu_platform") == platform)
    options = ort.SessionOptions()
    options.add_provider_for_devices([device], {} if platform else chosen)
    for name, size in asked["dims"].items():
        options.add_free_dimension_override_by_name(name, size)
    return ort, options


if way == "model-compiler":
    ort, options = with_plugin()
    imported()
    # Without this, QNN leaves most of a transformer on the CPU.
    level = "ORT_ENABLE_BASIC" if asked["target"].startswith("qnn") else "ORT_DISABLE_ALL"
    choices = {"graph_optimization_level": getattr(ort.GraphOptimizationLevel, level)}
    ort.ModelCompiler(options, model, asked["embed"], **choices).compile_to_file(output)
elif way == "session":
    ort, options = with_plugin()
    imported()
    ort.InferenceSession(model, options, enable_fallback=False)
elif way == "inference":
    import statistics
    import timeit

    import numpy as np

    ort, options = with_plugin()
    imported()
    session = ort.InferenceSession(model, options, enable_fallback=False)
    feed = {each.name: np.ones(each.shape, np.float32) for each in session.get_inputs()}
    print(statistics.median(timeit.repeat(lambda: session.run(None, feed), number=1, repeat=16)[1:]))
else:
    import onnx
    import openvino as ov

    imported()
    compiled = ov.Core().compile_model(model, "CPU", F32)
    if way == "export":
        node = onnx.helper.make_node("EPContext", [], [], ep_cache_context=compiled.export_model().getvalue())
        onnx.save(onnx.helper.make_model(onnx.helper.make_graph([node], "context", [], [])), output)
print("done", flush=True)
os._exit(0)  # unloading the vendors' libraries is no part of the work
