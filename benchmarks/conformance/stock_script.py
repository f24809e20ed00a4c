"""An application that knows nothing of epcache. For each line of its input, it runs one model in the stock plugin."""

import importlib
import json
import os
import pickle
import sys
from pathlib import Path

import onnxruntime as ort

_PACKAGES = {"OpenVINOExecutionProvider": "onnxruntime_ep_openvino", "QNNExecutionProvider": "onnxruntime_qnn"}

# The vendors print to the standard output.
replies = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)
provider = sys.argv[1]
ort.register_execution_provider_library(provider, importlib.import_module(_PACKAGES[provider]).get_library_path())
devices = [each for each in ort.get_ep_devices() if each.ep_name == provider and each.device.type.name == "CPU"]

for line in sys.stdin:
    model, provider_options, values = json.loads(line)
    options = ort.SessionOptions()
    options.add_provider_for_devices(devices[:1], provider_options)
    try:
        session = ort.InferenceSession(model, options, enable_fallback=False)
        Path(values).write_bytes(pickle.dumps(session.run(None, pickle.loads(Path(values).read_bytes()))))
        print(json.dumps(None), file=replies)
    except Exception as error:
        print(json.dumps(str(error)), file=replies)
