"""The targets for OpenVINO's devices, from what the plugin says of them."""

import re
from collections.abc import Mapping

from ep_context.compile.backends.openvino import PROVIDER
from ep_context.compile.backends.openvino.instruction_sets import INSTRUCTION_SETS, precisions
from ep_context.compile.messages import Plugin, Target

PROCESSORS = {
    "4000": "Intel Core Ultra 200V (Lunar Lake)",
    "5010": "Intel Core Ultra Series 3 (Panther Lake)",
    "5020": "Intel Core Series 3 (Wildcat Lake)",
    "6010": "Intel Nova Lake",
}
"""The NPUs that the plugin compiles for without having one (its `ov_factory.h`), by their platforms."""

VIRTUAL_REGISTRATION = f"{PROVIDER}.virtual"
"""Under a name with this ending, the plugin lists those NPUs, and no real device."""

DEVICE_FACT = re.compile("ARCH|DRIVER|COMPILER")
"""The metadata that a real device's blob depends on. A GPU has no entry for its driver."""


def _base_target(name: str, kind: str, versions: Mapping[str, str]) -> Target:
    """Return what all of OpenVINO's targets have in common."""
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


def cpu_target(name: str, reported: str, versions: Mapping[str, str]) -> Target:
    """Return the target for the instruction set that has this name here, and that OpenVINO calls `reported`."""
    target = _base_target(f"openvino-cpu-{name}", "cpu", versions)
    target["fingerprint"]["isa"] = reported
    target["precisions"] = precisions(name) if name in INSTRUCTION_SETS else ["f32", "bf16", "f16"]
    return target


def finding_again(plugin: Plugin, metadata: Mapping[str, str]) -> Plugin:
    """Return `plugin` with what tells the GPU or NPU that has this metadata from the plugin's other devices."""
    telling_key = "npu_platform" if "npu_platform" in metadata else "ov_device"
    return {**plugin, "device_metadata": {telling_key: metadata[telling_key]}}


def accelerator(kind: str, device_id: str, metadata: Mapping[str, str], versions: Mapping[str, str]) -> Target:
    """Return the target for a GPU or an NPU, which may be a virtual one."""
    platform = metadata.get("npu_platform")
    target = _base_target(f"openvino-{kind}" + (f"-{platform}" if platform else ""), kind, versions)
    facts = {key: value for key, value in metadata.items() if DEVICE_FACT.search(key) or key == "npu_platform"}
    target["fingerprint"] |= {"device_id": device_id, **facts}
    target["precisions"] = ["f16"] if kind == "npu" else ["f32", "f16"]
    target["static_shapes"] = kind == "npu"
    target["prover"] = None if platform else "provider"
    target["hardware"] = PROCESSORS.get(platform or "") or metadata.get("FULL_DEVICE_NAME", "")
    return target
