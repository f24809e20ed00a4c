"""The QNN targets of this interpreter."""

import ctypes
import importlib.util
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from ep_context.compile.backends.qnn import ANY_SOC, PROVIDER
from ep_context.compile.backends.qnn.socs import GENERATIONS, all_targets
from ep_context.compile.hosts.here import plugin_devices, plugin_of
from ep_context.compile.messages import Probed, Prover, Target
from epcache_base.plugins import device_kind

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
    device = next((each for each in devices if device_kind(each) == "npu"), devices[0])
    versions = {"plugin": metadata.version("onnxruntime-qnn"), "sdk": qnn.build_and_package_info.qnn_version}
    prover: Prover = "provider" if device_kind(device) == "npu" else "emulator"
    for target in all_targets(versions, qnn.get_qnn_htp_path(), prover):
        yield {**target, "plugin": plugin_of(device, PROVIDER)}
