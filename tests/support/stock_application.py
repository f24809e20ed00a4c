"""An application that knows nothing of epcache. It opens all the models, and then runs each."""

import importlib
import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort

request = json.loads(Path(sys.argv[1]).read_text())
provider = request["provider"]
package = {"OpenVINOExecutionProvider": "onnxruntime_ep_openvino", "QNNExecutionProvider": "onnxruntime_qnn"}[provider]
ort.register_execution_provider_library(provider, importlib.import_module(package).get_library_path())
devices = [each for each in ort.get_ep_devices() if each.ep_name == provider and each.device.type.name == "CPU"]

sessions, seen = [], []
for case in request["cases"]:
    options = ort.SessionOptions()
    options.add_provider_for_devices(devices[:1], request["options"])
    if case["component"]:
        component = ort.ModelPackageContext(case["model"]).select_component(
            case["component"], ort.ModelPackageOptions(options)
        )
        seen.append({"variant": component.get_selected_variant_name()})
        sessions.append(component.create_session())
    else:
        seen.append({})
        sessions.append(ort.InferenceSession(case["model"], options, enable_fallback=False))

for case, session, facts in zip(request["cases"], sessions, seen, strict=True):
    facts["onnxruntime"] = ort.__version__
    facts["providers"] = session.get_providers()
    facts["inputs"] = [value.name for value in session.get_inputs()]
    facts["outputs"] = [value.name for value in session.get_outputs()]
    facts["metadata"] = session.get_modelmeta().custom_metadata_map
    if text := facts["metadata"].get(f"ep_compatibility_info.{provider}"):
        facts["rating"] = ort.capi._pybind_state.get_model_compatibility_for_ep_devices(devices[:1], text).name
    np.savez(case["result"], *session.run(None, dict(np.load(case["feed"]))))
Path(sys.argv[2]).write_text(json.dumps(seen))
