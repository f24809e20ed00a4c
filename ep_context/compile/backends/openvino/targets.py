"""The OpenVINO targets of this interpreter and machine."""

import importlib.util
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

from ep_context.compile.backends.openvino import PROVIDER
from ep_context.compile.backends.openvino.devices import (
    DEVICE_KEYS,
    INSTRUCTION_SETS,
    PROCESSORS,
    VIRTUAL_REGISTRATION,
    accelerator,
    at_or_below,
    cpu_target,
    name_of,
)
from ep_context.compile.backends.openvino.vendor import bundled_openvino
from ep_context.compile.hosts.here import plugin_devices, plugin_of
from ep_context.compile.messages import Probed, Target
from epcache_base.plugins import device_kind


def add_targets(found: Probed, default: Probed | None) -> None:
    """Add OpenVINO's targets to `found`, and why others are unavailable. `default` is the default toolchain's."""
    if not importlib.util.find_spec("onnxruntime_ep_openvino"):
        why = "is not installed" if platform.machine() == "x86_64" else "exists only for x86-64"
        found["unavailable"]["openvino-cpu"] = f"onnxruntime-ep-openvino {why}"
        return
    import onnxruntime_ep_openvino as plugin_package

    from ep_context.compile.backends.openvino.runtime import own_instruction_set

    library = Path(plugin_package.get_library_path())
    bundled, installed = bundled_openvino(library.parent), metadata.version("openvino")
    if bundled != installed:
        reason = f"the plugin bundles OpenVINO {bundled}, but {installed} is installed: install openvino=={bundled}"
        found["unavailable"]["openvino-cpu"] = reason
        return
    real = _devices(PROVIDER, library)
    cpu = next((device for device in real if device.ep_metadata.get("ov_device") == "CPU"), None)
    _add_cpu_targets(found, cpu, own_instruction_set() or _instruction_set_in(default))
    _add_accelerators(found, real, library)


def _instruction_set_in(default: Probed | None) -> str:
    """Return this CPU's instruction set as the default toolchain found it, for an OpenVINO that is too old to tell."""
    if default is None:
        return ""
    own = default["aliases"].get("openvino-cpu")
    return next((target["fingerprint"]["isa"] for target in default["targets"] if target["name"] == own), "")


def _add_cpu_targets(found: Probed, device: Any, reported: str) -> None:
    own = name_of(reported)
    # A set that the table lacks is newer than all in it, but only AVX2 is sure to be a part of it.
    reachable = at_or_below(own if own in INSTRUCTION_SETS else "avx2")
    found["aliases"]["openvino-cpu"] = f"openvino-cpu-{own}"
    for name in dict.fromkeys([*INSTRUCTION_SETS, own]):
        if name != own and name not in reachable:
            found["unavailable"][f"openvino-cpu-{name}"] = f"this machine's CPU ({own}) lacks that instruction set"
            continue
        target = cpu_target(name, reported if name == own else INSTRUCTION_SETS[name].reported_as, _versions())
        target["environment"] = {} if name == own else {"ONEDNN_MAX_CPU_ISA": INSTRUCTION_SETS[name].limit}
        # The native route needs less memory, so it goes first even where the plugin has the device.
        target["routes"] = ["native", "provider"] if device else ["native"]
        target["plugin"] = plugin_of(device, PROVIDER, ("ov_device",)) if device else None
        target["prover"] = "provider" if device else "openvino"
        found["targets"].append(target)


def _add_accelerators(found: Probed, real: list[Any], library: Path) -> None:
    for kind in ("gpu", "npu"):
        if device := next((each for each in real if device_kind(each) == kind), None):
            found["targets"].append(_accelerator(device, PROVIDER))
        else:
            found["unavailable"][f"openvino-{kind}"] = f"the plugin finds no Intel {kind.upper()} on this machine"
    if any(library.parent.glob("*npu_compiler*")):
        virtual = [each for each in _devices(VIRTUAL_REGISTRATION, library) if "npu_platform" in each.ep_metadata]
        found["targets"] += [_accelerator(device, VIRTUAL_REGISTRATION) for device in virtual]
    else:
        reason = "its compiler is for Windows: run `epcache toolchain add NAME --platform windows-amd64`"
        found["unavailable"] |= {f"openvino-npu-{number}": reason for number in PROCESSORS}


def _devices(registration: str, library: Path) -> list[Any]:
    return [each for each in plugin_devices(registration, str(library)) if each.ep_name == PROVIDER]


def _accelerator(device: Any, registration: str) -> Target:
    target = accelerator(device_kind(device), f"{device.device.device_id:x}", device.ep_metadata, _versions())
    return {**target, "plugin": plugin_of(device, registration, DEVICE_KEYS)}


def _versions() -> dict[str, str]:
    return {"plugin": metadata.version("onnxruntime-ep-openvino"), "openvino": metadata.version("openvino")}
