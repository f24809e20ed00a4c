"""The peer: write an embedded context model as one would without epcache. `MODEL OUTPUT`; waits for a line first."""

import os
import sys

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")

import onnxruntime as ort
import onnxruntime_ep_openvino as plugin

ort.register_execution_provider_library("openvino", plugin.get_library_path())
devices = [each for each in ort.get_ep_devices() if each.ep_metadata.get("ov_device") == "CPU"]
options = ort.SessionOptions()
options.add_provider_for_devices(devices[:1], {"load_config": '{"CPU": {"INFERENCE_PRECISION_HINT": "f32"}}'})
print("ready", flush=True)
input()
ort.ModelCompiler(options, sys.argv[1], embed_compiled_data_into_model=True).compile_to_file(sys.argv[2])
