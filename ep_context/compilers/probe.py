"""The probe step: find which targets this interpreter and machine can build for."""

import importlib
import importlib.util
import platform
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import onnxruntime as ort

from ep_context.compilers.runtime import RUNTIME_ERRORS, device_type, explain, plugin_devices
from ep_context.files import sha256_of
from ep_context.payload import Payload
from ep_context.steps.messages import QNN_ANY_SOC, DeclaredTarget, Plugin, Probed, ProbeRequest, Prover, Target

QNN = "QNNExecutionProvider"

# On x86, QNN ignores htp_arch unless soc_model agrees, so each generation is built for its first phone SoC.
_QNN_SOCS = {68: 30, 69: 36, 73: 43, 75: 57, 79: 69, 81: 87, 85: 103}
_NEWEST_NAMED_ARCH = 81  # the provider warns of any later htp_arch
_QNN_OPTIONS = {
    "htp_graph_finalization_optimization_mode": "[0-3]",
    "offload_graph_io_quantization": "[01]",
    "vtcm_mb": "[0-9]{1,2}",
}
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


def plugin_of(device: Any, registration: str, match: tuple[str, ...] = ()) -> Plugin:
    return {
        "library": device.ep_metadata["library_path"],
        "registration": registration,
        "device_type": device_type(device),
        "device_metadata": {key: device.ep_metadata[key] for key in match},
    }


def _add_built_in_targets(found: Probed, instruction_set: str) -> None:
    if importlib.util.find_spec("onnxruntime_ep_openvino"):
        importlib.import_module("ep_context.compilers.probe_openvino").add_targets(found, instruction_set)
    else:
        found["unavailable"]["openvino-cpu"] = "onnxruntime-ep-openvino is not installed"
    if importlib.util.find_spec("onnxruntime_qnn"):
        found["targets"] += _qnn_targets()
    else:
        names = [*(f"qnn-htp-v{generation}" for generation in _QNN_SOCS), QNN_ANY_SOC]
        found["unavailable"] |= dict.fromkeys(names, "onnxruntime-qnn is not installed: install the `qnn` extra")


def _qnn_targets() -> Iterator[Target]:
    import onnxruntime_qnn as qnn

    devices = plugin_devices(QNN, qnn.get_library_path())
    device = next((each for each in devices if device_type(each) == "npu"), devices[0])
    hardware = {
        f"qnn-htp-v{generation}": {"soc_model": str(soc)}
        | ({"htp_arch": str(generation)} if generation <= _NEWEST_NAMED_ARCH else {})
        for generation, soc in _QNN_SOCS.items()
    }
    for name, options in {**hardware, QNN_ANY_SOC: {"soc_model": "N"}}.items():
        yield {
            "name": name,
            "provider": QNN,
            "device": "npu",
            "fingerprint": {"plugin": metadata.version("onnxruntime-qnn"), "device": "npu", **options},
            "routes": ["provider"],
            "plugin": plugin_of(device, QNN),
            "options": {"backend_path": qnn.get_qnn_htp_path(), **options},
            "allowed_options": _QNN_OPTIONS,
            "environment": {},
            "precisions": ["f16"],
            "static_shapes": True,
            "shares_weights": True,
            "embeds_partitions": True,
            "prover": "provider" if device_type(device) == "npu" else "emulator",
        }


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
