"""Under Wine: list a plugin's devices, or compile one model. It has only ONNX Runtime, the plugin and the base.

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

sys.path.append(str(Path(__file__).parent))  # where each run has the base, beside its copy of this file
from epcache_base import plugins


def _options(device: Any, provider_options: dict[str, str]) -> Any:
    options = ort.SessionOptions()
    options.add_provider_for_devices([device], provider_options)
    return options


def _compile(device: Any, request: dict[str, Any]) -> None:
    options = plugins.configure(_options(device, request["options"]), request["entries"], request["log_level"])
    how = {key: request[key] for key in ("optimisation", "large_bytes")}
    plugins.compile_to_file(ort, Path(request["source"]), options, Path(request["output"]), **how)


def _describe(device: Any) -> dict[str, Any]:
    return {
        "provider": device.ep_name,
        "device_type": plugins.device_kind(device),
        "device_id": f"{device.device.device_id:x}",
        "metadata": dict(device.ep_metadata),
        "compatibility": plugins.sample_compatibility(ort, _options(device, {}), device.ep_name),
    }


def main(folder: Path) -> None:
    """Do what the request in `folder` says."""
    request = json.loads((folder / "request.json").read_bytes())
    ort.disable_telemetry_events()
    ort.set_default_logger_severity(3)
    library = request.get("library") or importlib.import_module(request["module"]).get_library_path()
    devices = plugins.register_library(ort, request["registration"], library)
    answer: dict[str, Any] = {}
    if "module" in request:
        answer["devices"] = list(map(_describe, devices))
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
