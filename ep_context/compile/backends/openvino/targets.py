"""The OpenVINO targets of this interpreter and machine."""

import importlib.util
import re
from importlib import metadata
from pathlib import Path
from typing import Any

from ep_context.compile.backends.openvino import PROVIDER
from ep_context.compile.backends.openvino.instruction_sets import INSTRUCTION_SETS, at_or_below, precisions
from ep_context.compile.backends.openvino.versions import bundled_openvino
from ep_context.compile.backends.plugin.session import plugin_devices, plugin_of
from ep_context.compile.messages import Probed, Target

_VIRTUAL = f"{PROVIDER}.virtual"  # under this name the plugin also lists the NPUs that it can cross-compile for


def add_targets(found: Probed, default: Probed | None) -> None:
    """Add OpenVINO's targets to `found`, and why others are unavailable. `default` is the default toolchain's."""
    if not importlib.util.find_spec("onnxruntime_ep_openvino"):
        found["unavailable"]["openvino-cpu"] = "onnxruntime-ep-openvino is not installed"
        return
    import onnxruntime_ep_openvino as plugin_package

    from ep_context.compile.backends.openvino.runtime import own_instruction_set

    library = Path(plugin_package.get_library_path())
    bundled, installed = bundled_openvino(library.parent), metadata.version("openvino")
    if bundled != installed:
        reason = f"the plugin bundles OpenVINO {bundled}, but {installed} is installed: install openvino=={bundled}"
        found["unavailable"]["openvino-cpu"] = reason
        return
    has_npu_compiler = any(library.parent.glob("*npu_compiler*"))
    registration = _VIRTUAL if has_npu_compiler else PROVIDER
    devices = [each for each in plugin_devices(registration, str(library)) if each.ep_name == PROVIDER]
    cpu = next((device for device in devices if device.ep_metadata.get("ov_device") == "CPU"), None)
    _add_cpu_targets(found, cpu, own_instruction_set() or _instruction_set_in(default))
    for kind in ("gpu", "npu"):
        present = [d for d in devices if d.ep_metadata.get("ov_device", "").startswith(kind.upper())]
        real = [device for device in present if device.device.metadata.get("is_virtual") != "1"]
        if real:
            found["targets"].append(_accelerator(f"openvino-{kind}", kind, real[0], PROVIDER))
        else:
            found["unavailable"][f"openvino-{kind}"] = f"the plugin finds no Intel {kind.upper()} on this machine"
        for device in (each for each in present if each not in real):
            name = f"openvino-npu-{device.ep_metadata['npu_platform']}"
            found["targets"].append(_accelerator(name, kind, device, _VIRTUAL))
    if not has_npu_compiler:
        found["unavailable"]["openvino-npu-PLATFORM"] = "the plugin has no NPU compiler library to cross-compile with"


def _instruction_set_in(default: Probed | None) -> str:
    """Return this CPU's instruction set as the default toolchain found it, for an OpenVINO that is too old to tell."""
    if default is None:
        return ""
    own = default["aliases"].get("openvino-cpu")
    return next((target["fingerprint"]["isa"] for target in default["targets"] if target["name"] == own), "")


def _add_cpu_targets(found: Probed, device: Any, reported: str) -> None:
    own = next((name for name, each in INSTRUCTION_SETS.items() if each.reported_as == reported), None)
    # A set that the table lacks is newer than all in it, but only AVX2 is sure to be a part of it.
    reachable = at_or_below(own or "avx2")
    own = own or re.sub(r"[^a-z0-9]+", "-", reported.lower().removeprefix("intel ")).strip("-")
    found["aliases"]["openvino-cpu"] = f"openvino-cpu-{own}"
    for name in dict.fromkeys([*INSTRUCTION_SETS, own]):
        if name != own and name not in reachable:
            found["unavailable"][f"openvino-cpu-{name}"] = f"this machine's CPU ({own}) lacks that instruction set"
            continue
        target = _base(f"openvino-cpu-{name}", "cpu")
        target["fingerprint"]["isa"] = reported if name == own else INSTRUCTION_SETS[name].reported_as
        target["environment"] = {} if name == own else {"ONEDNN_MAX_CPU_ISA": INSTRUCTION_SETS[name].limit}
        target["precisions"] = precisions(name) if name in INSTRUCTION_SETS else ["f32", "bf16", "f16"]
        # The native route needs less memory, so it goes first even where the plugin has the device.
        target["routes"] = ["native", "provider"] if device else ["native"]
        target["plugin"] = plugin_of(device, PROVIDER, ("ov_device",)) if device else None
        target["prover"] = "provider" if device else "openvino"
        found["targets"].append(target)


def _accelerator(name: str, kind: str, device: Any, registration: str) -> Target:
    target = _base(name, kind)
    virtual = registration == _VIRTUAL
    details = {key: value for key, value in device.ep_metadata.items() if re.search("ARCH|DRIVER|COMPILER|npu_", key)}
    target["fingerprint"] |= {"device_id": f"{device.device.device_id:x}", **details}
    target["plugin"] = plugin_of(device, registration, ("npu_platform",) if virtual else ("ov_device",))
    target["precisions"] = ["f16"] if kind == "npu" else ["f32", "f16"]
    target["static_shapes"] = kind == "npu"
    target["prover"] = None if virtual else "provider"
    return target


def _base(name: str, kind: str) -> Target:
    versions = {"plugin": metadata.version("onnxruntime-ep-openvino"), "openvino": metadata.version("openvino")}
    return {
        "name": name,
        "provider": PROVIDER,
        "device": kind,
        "fingerprint": {**versions, "device": kind},
        "routes": ["provider"],
        "plugin": None,
        "options": {},
        "allowed_options": {},
        "environment": {},
        "precisions": ["f32"],
        "static_shapes": False,
        "shares_weights": False,
        "embeds_partitions": True,
        "prover": None,
    }
