"""The targets of any plugin: one that the configuration declares, and those of a toolchain for Windows."""

import importlib
import json
from pathlib import Path

import onnxruntime as ort

from ep_context.compile.backends import vendor_for
from ep_context.compile.backends.plugin.session import device_type, plugin_devices, plugin_of
from ep_context.compile.backends.vendor import CHANGES_AT_BOOT
from ep_context.compile.hosts import wine
from ep_context.compile.messages import DeclaredTarget, Plugin, Probed, Prover, Target, WindowsDevice
from ep_context.payload import Payload
from epcache_base.files import sha256_of_chunks

# No slash and no dot before a letter: neither a path nor a library's name.
_PLAIN_VALUE = r"(?:[A-Za-z0-9_,:=+-]|\.(?=[0-9])){1,256}"
_PROVERS: dict[str, Prover | None] = {"hardware": "provider", "emulator": "emulator", "nothing": None}


def declared_target(name: str, declared: DeclaredTarget) -> Target:
    """Load a declared plugin and return its target. Raises RuntimeError if it offers no such device."""
    provider = declared["provider"]
    library = declared["library"] or importlib.import_module(declared["package"] or "").get_library_path()
    # Some plugins call themselves by whatever name they are registered under.
    offered = plugin_devices(provider, library)
    devices = [each for each in offered if each.ep_name == provider and declared["device"] in (None, device_type(each))]
    if not devices:
        listed = ", ".join(sorted({f"{each.ep_name} on {device_type(each)}" for each in offered})) or "none"
        raise RuntimeError(f"the library offers no such device for {provider} here; it offers: {listed}")
    device = devices[0]
    details = {key: value for key, value in device.ep_metadata.items() if key != "library_path"}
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
            **{f"device.{key}": value for key, value in details.items() if key not in CHANGES_AT_BOOT},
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


def add_windows_targets(found: Probed, folder: Path) -> None:
    """Add a target for each device that the toolchain in `folder` compiled for when it was made."""
    devices: list[WindowsDevice] = json.loads((folder / wine.DEVICES_FILE).read_bytes())
    for device in devices:
        vendor = vendor_for(device["provider"])
        plugin: Plugin = {
            "library": device["metadata"]["library_path"],
            "registration": vendor.windows_plugin[1] if vendor.windows_plugin else vendor.provider,
            "device_type": device["device_type"],
            "device_metadata": {},
            "windows_folder": str(folder),
        }
        target = vendor.windows_target(device, plugin)
        target["fingerprint"] |= {"platform": wine.PLATFORM, "prepared_by": ort.__version__}
        if wine.programs():
            found["targets"].append(target)
        else:
            found["unavailable"][target["name"]] = wine.MISSING


def _digest(path: Path) -> str:
    return sha256_of_chunks(Payload(path).chunks())
