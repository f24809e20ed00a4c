"""The probe step: find which targets this interpreter and machine can build for."""

import importlib
import importlib.util
import platform
from pathlib import Path

import onnxruntime as ort

from ep_context.compile.backends.qnn import targets as probe_qnn
from ep_context.compile.messages import DeclaredTarget, Probed, ProbeRequest, Prover, Target
from ep_context.compile.runtime import RUNTIME_ERRORS, device_type, explain, plugin_devices, plugin_of
from ep_context.files import sha256_of
from ep_context.payload import Payload

# No slash and no dot before a letter: neither a path nor a library's name.
_PLAIN_VALUE = r"(?:[A-Za-z0-9_,:=+-]|\.(?=[0-9])){1,256}"
_PLUGIN_ERRORS: tuple[type[Exception], ...] = (*RUNTIME_ERRORS, ImportError, AttributeError, OSError)
_PROVERS: dict[str, Prover | None] = {"hardware": "provider", "emulator": "emulator", "nothing": None}


def run(request: ProbeRequest) -> Probed:
    system = f"{platform.system()}-{platform.machine()}".lower()
    found: Probed = {"targets": [], "unavailable": {}, "aliases": {}}
    if request["declared"] is None:
        _add_built_in_targets(found, request["instruction_set"])
    else:
        name, declared = request["declared"]
        try:
            found["targets"].append(_declared_target(name, declared))
        except _PLUGIN_ERRORS as error:
            found["unavailable"][name] = explain(error)
    for target in found["targets"]:
        target["fingerprint"] |= {"provider": target["provider"], "onnxruntime": ort.__version__, "platform": system}
    return found


def _add_built_in_targets(found: Probed, instruction_set: str) -> None:
    if importlib.util.find_spec("onnxruntime_ep_openvino"):
        importlib.import_module("ep_context.compile.backends.openvino.targets").add_targets(found, instruction_set)
    else:
        found["unavailable"]["openvino-cpu"] = "onnxruntime-ep-openvino is not installed"
    probe_qnn.add_targets(found)


def _declared_target(name: str, declared: DeclaredTarget) -> Target:
    provider = declared["provider"]
    library = declared["library"] or importlib.import_module(declared["package"] or "").get_library_path()
    # Some plugins call themselves by whatever name they are registered under.
    offered = plugin_devices(provider, library)
    devices = [each for each in offered if each.ep_name == provider and declared["device"] in (None, device_type(each))]
    if not devices:
        listed = ", ".join(sorted({f"{each.ep_name} on {device_type(each)}" for each in offered})) or "none"
        raise RuntimeError(f"the library offers no such device for {provider} here; it offers: {listed}")
    device = devices[0]
    # A relative backend library is found beside the plugin, as its own loader would.
    files = {key: Path(library).parent / value for key, value in declared["options"].items()}
    options = {
        key: _digest(files[key]) if files[key].is_file() else value for key, value in declared["options"].items()
    }
    return {
        "name": name,
        "provider": provider,
        "device": device_type(device),
        "fingerprint": {
            "plugin": device.ep_metadata.get("version", ""),
            "library": _digest(Path(library)),
            "device": f"{device_type(device)} {device.device.vendor_id:x}:{device.device.device_id:x}",
            **{f"device.{key}": value for key, value in device.ep_metadata.items() if key != "library_path"},
            **{f"option.{key}": value for key, value in options.items()},
        },
        "routes": ["provider"],
        "plugin": plugin_of(device, provider),
        "options": declared["options"],
        "allowed_options": dict.fromkeys(declared["allowed_options"], _PLAIN_VALUE),
        "environment": {},
        "precisions": [declared["precision"]],
        "static_shapes": declared["static_shapes"],
        "shares_weights": False,
        "embeds_partitions": False,
        "prover": _PROVERS[declared["runs_on"]],
    }


def _digest(path: Path) -> str:
    return sha256_of(Payload(path).chunks())
