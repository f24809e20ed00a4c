"""The QNN targets of this interpreter."""

import ctypes
import importlib.util
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from ep_context.compile.backends.plugin.session import device_type, plugin_devices, plugin_of
from ep_context.compile.backends.qnn import ANY_SOC, PROVIDER
from ep_context.compile.backends.qnn.socs import GENERATIONS, describe, hardware_options
from ep_context.compile.messages import Probed, Target

_ALLOWED_OPTIONS = {
    "htp_graph_finalization_optimization_mode": "[0-3]",
    "offload_graph_io_quantization": "[01]",
    "vtcm_mb": "[0-9]{1,2}",
}
_NO_DEVICE = "the plugin finds no Qualcomm NPU here, and it compiles without one only on x86-64"


def add_targets(found: Probed, _default: Probed | None) -> None:
    """Add QNN's targets to `found`, or why they are unavailable."""
    obstacle = _obstacle()
    targets = [] if obstacle else list(_targets())
    found["targets"] += targets
    if not targets:
        names = [*(f"qnn-htp-v{generation}" for generation in GENERATIONS), ANY_SOC]
        found["unavailable"] |= dict.fromkeys(names, obstacle or _NO_DEVICE)


def _obstacle() -> str | None:
    if not importlib.util.find_spec("onnxruntime_qnn"):
        return "onnxruntime-qnn is not installed: install the `qnn` extra"
    import onnxruntime_qnn as qnn

    # Without this library, the provider still offers its device, and then takes no node.
    system = Path(qnn.get_qnn_htp_path()).with_name("libQnnSystem.so")
    try:
        ctypes.CDLL(str(system))
    except OSError as error:
        cause = str(error).rpartition("/")[2]
        return f"Qualcomm's libraries do not load ({cause}); they need the system's libatomic1"
    return None


def _targets() -> Iterator[Target]:
    import onnxruntime_qnn as qnn

    devices = plugin_devices(PROVIDER, qnn.get_library_path())
    if not devices:
        return
    device = next((each for each in devices if device_type(each) == "npu"), devices[0])
    versions = {"plugin": metadata.version("onnxruntime-qnn"), "sdk": qnn.build_and_package_info.qnn_version}
    kinds = [(f"qnn-htp-v{arch}", hardware_options(soc.number), describe(soc)) for arch, soc in GENERATIONS.items()]
    for name, options, hardware in [*kinds, (ANY_SOC, {"soc_model": "N"}, "one SoC, by its number or part number")]:
        yield {
            "name": name,
            "provider": PROVIDER,
            "device": "npu",
            "fingerprint": {**versions, "device": "npu", **options},
            "routes": ["provider"],
            "plugin": plugin_of(device, PROVIDER),
            "options": {"backend_path": qnn.get_qnn_htp_path(), **options},
            "allowed_options": _ALLOWED_OPTIONS,
            "environment": {},
            "precisions": ["f16"],
            "static_shapes": True,
            "shares_weights": True,
            "embeds_partitions": True,
            "prover": "provider" if device_type(device) == "npu" else "emulator",
            "hardware": hardware,
        }
