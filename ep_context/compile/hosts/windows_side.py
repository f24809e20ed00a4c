"""What runs under Wine: list a plugin's devices, or compile one model. It needs only ONNX Runtime and the plugin.

It reads `request.json` in the folder that it is given, creates `started` once the plugin is loaded, and then writes
`answer.json`.
"""

import importlib
import json
import os
import sys
from pathlib import Path
from typing import Any

import onnxruntime as ort


def _compile(device: Any, request: dict[str, Any]) -> None:
    options = ort.SessionOptions()
    options.log_severity_level = request["log_level"]
    for key, value in request["entries"].items():
        options.add_session_config_entry(key, value)
    options.add_provider_for_devices([device], request["options"])
    ort.ModelCompiler(
        options,
        request["source"],
        external_initializers_file_path=f"{Path(request['output']).stem}.data",
        external_initializers_size_threshold=request["large_bytes"],
        graph_optimization_level=ort.GraphOptimizationLevel(request["optimisation"]),
    ).compile_to_file(request["output"])


def _describe(device: Any, sample: bytes) -> dict[str, Any]:
    options = ort.SessionOptions()
    options.add_provider_for_devices([device], {})
    compiled = ort.ModelCompiler(options, sample, embed_compiled_data_into_model=True).compile_to_bytes()
    return {
        "provider": device.ep_name,
        "device_type": device.device.type.name.lower(),
        "device_id": f"{device.device.device_id:x}",
        "metadata": dict(device.ep_metadata),
        "compatibility": ort.capi._pybind_state.get_compatibility_info_from_model_bytes(compiled, device.ep_name) or "",
    }


def main(folder: Path) -> None:
    """Do what the request in `folder` says."""
    request = json.loads((folder / "request.json").read_bytes())
    ort.disable_telemetry_events()
    ort.set_default_logger_severity(3)
    library = request.get("library") or importlib.import_module(request["module"]).get_library_path()
    ort.register_execution_provider_library(request["registration"], library)
    devices = [each for each in ort.get_ep_devices() if each.ep_metadata.get("library_path") == library]
    answer: dict[str, Any] = {}
    if "sample" in request:
        answer["devices"] = [_describe(each, bytes.fromhex(request["sample"])) for each in devices]
    else:
        device = next(each for each in devices if request["device_metadata"].items() <= each.ep_metadata.items())
        (folder / "started").touch()
        try:
            _compile(device, request)
        except Exception as error:  # the bindings' exceptions share no base class
            answer["error"] = str(error)
    (folder / "answer.json").write_text(json.dumps(answer))
    sys.stdout.flush()
    os._exit(0)  # unloading the vendor's libraries takes time


if __name__ == "__main__":
    main(Path(sys.argv[1]))
