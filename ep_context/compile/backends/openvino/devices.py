"""The targets for OpenVINO's devices, from what the plugin says of them."""

import re
from collections.abc import Mapping

from ep_context.compile.backends.openvino import PROVIDER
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


def base_target(name: str, kind: str, versions: Mapping[str, str]) -> Target:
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


def accelerator(plugin: Plugin, device_id: str, metadata: Mapping[str, str], versions: Mapping[str, str]) -> Target:
    """Return the target for a GPU or an NPU. `plugin` finds the device again, which may be a virtual one."""
    kind, platform = plugin["device_type"], metadata.get("npu_platform")
    target = base_target(f"openvino-{kind}" + (f"-{platform}" if platform else ""), kind, versions)
    facts = {key: value for key, value in metadata.items() if DEVICE_FACT.search(key) or key == "npu_platform"}
    telling_key = "npu_platform" if platform else "ov_device"
    target["fingerprint"] |= {"device_id": device_id, **facts}
    target["plugin"] = {**plugin, "device_metadata": {telling_key: metadata[telling_key]}}
    target["precisions"] = ["f16"] if kind == "npu" else ["f32", "f16"]
    target["static_shapes"] = kind == "npu"
    target["prover"] = None if platform else "provider"
    target["hardware"] = PROCESSORS.get(platform or "") or metadata.get("FULL_DEVICE_NAME", "")
    return target
