"""The target of a plugin that the configuration declares."""

import importlib
from pathlib import Path

from ep_context.compile.backends.plugin.session import device_type, plugin_devices, plugin_of
from ep_context.compile.messages import DeclaredTarget, Prover, Target
from ep_context.files import sha256_of
from ep_context.payload import Payload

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
