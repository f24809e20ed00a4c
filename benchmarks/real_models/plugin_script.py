"""The stock ONNX Runtime with a stock plugin: `PROVIDER OPTIONS compile MODEL OUTPUT`, or `... run MODEL VALUES`."""

import importlib
import json
import pickle
import sys
from pathlib import Path

import onnxruntime as ort

provider, provider_options, action, model, output = sys.argv[1:]
is_qnn = provider == "QNNExecutionProvider"
plugin = importlib.import_module("onnxruntime_qnn" if is_qnn else "onnxruntime_ep_openvino")
ort.register_execution_provider_library(provider, plugin.get_library_path())
devices = [each for each in ort.get_ep_devices() if each.ep_name == provider and each.device.type.name == "CPU"]
options = ort.SessionOptions()
options.log_severity_level = 3
options.add_provider_for_devices(devices[:1], json.loads(provider_options))

if action == "compile":
    # Unless constants are folded, QNN leaves most of a transformer on the CPU.
    level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC if is_qnn else ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    ort.ModelCompiler(options, model, graph_optimization_level=level).compile_to_file(output)
else:
    session, values = ort.InferenceSession(model, options, enable_fallback=False), Path(output)
    values.write_bytes(pickle.dumps([session.run(None, feed) for feed in pickle.loads(values.read_bytes())]))
