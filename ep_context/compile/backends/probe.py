"""The probe step: find which targets this interpreter and machine can build for."""

import importlib
from pathlib import Path
from types import SimpleNamespace

import onnxruntime as ort

from ep_context.compile import backends, hosts
from ep_context.compile.backends.vendor import CHANGES_AT_BOOT, COMPATIBILITY
from ep_context.compile.graph.runtime import RUNTIME_ERRORS, explain
from ep_context.compile.hosts.here import plugin_devices, plugin_of
from ep_context.compile.messages import DeclaredTarget, Plugin, Probed, ProbeRequest, Prover, Target
from ep_context.payload import Payload
from epcache_base.files import sha256_of_chunks
from epcache_base.plugins import device_kind, this_platform

_PLUGIN_ERRORS: tuple[type[Exception], ...] = (*RUNTIME_ERRORS, ImportError, AttributeError, OSError)
# No slash and no dot before a letter: neither a path nor a library's name.
_PLAIN_VALUE = r"(?:[A-Za-z0-9_,:=+-]|\.(?=[0-9])){1,256}"
_PROVERS: dict[str, Prover | None] = {"hardware": "provider", "emulator": "emulator", "nothing": None}


def run(request: ProbeRequest) -> Probed:
    """Return the built-in targets, or the one that is declared, and why any are unavailable."""
    found: Probed = {"targets": [], "unavailable": {}, "aliases": {}}
    if "windows_folder" in request:
        _add_windows_targets(found, Path(request["windows_folder"]))
    elif request["declared"] is None:
        for vendor in backends.VENDORS:
            importlib.import_module(f"{backends.__name__}.{vendor.folder}.targets").add_targets(
                found, request["default"]
            )
    else:
        name, declared = request["declared"]
        try:
            found["targets"].append(_declared_target(name, declared))
        except _PLUGIN_ERRORS as error:
            found["unavailable"][name] = explain(error)
    for target in found["targets"]:
        own = {"provider": target["provider"], "onnxruntime": ort.__version__, "platform": this_platform()}
        target["fingerprint"] |= {key: value for key, value in own.items() if key not in target["fingerprint"]}
    return found


def _declared_target(name: str, declared: DeclaredTarget) -> Target:
    """Load a declared plugin and return its target. Raises RuntimeError if it offers no such device."""
    provider = declared["provider"]
    library = declared["library"] or importlib.import_module(declared["package"] or "").get_library_path()
    # Some plugins call themselves by whatever name they are registered under.
    offered = plugin_devices(provider, library)
    devices = [each for each in offered if each.ep_name == provider and declared["device"] in (None, device_kind(each))]
    if not devices:
        listed = ", ".join(sorted({f"{each.ep_name} on {device_kind(each)}" for each in offered})) or "none"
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
        "device": device_kind(device),
        "fingerprint": {
            "plugin": device.ep_metadata.get("version", ""),
            "library": _digest(Path(library)),
            "device": f"{device_kind(device)} {device.device.vendor_id:x}:{device.device.device_id:x}",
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


def _add_windows_targets(found: Probed, toolchain: Path) -> None:
    platform = hosts.platform_of(toolchain)
    for listed in platform.devices:
        provider, kind, details = listed["provider"], listed["device_type"], listed["metadata"]
        vendor, versions = backends.vendor_for(provider), listed["versions"]
        if not (windows := vendor.packages.windows):
            continue
        plugin: Plugin = {
            "library": details["library_path"],
            "registration": windows.registration,
            "device_type": kind,
            "device_metadata": {key: details[key] for key in windows.device_keys if key in details},
            "windows_folder": str(toolchain),
        }
        unknown = dict.fromkeys(("isa", "soc_model", "vendor_id", "library"))
        details = {**details, COMPATIBILITY: listed["compatibility"]}
        device = SimpleNamespace(
            provider=provider, device=kind, device_id=listed["device_id"], details=details, **unknown
        )
        machine = SimpleNamespace(
            onnxruntime=versions["onnxruntime"], platform=platform.name, providers={provider: versions["plugin"]}
        )
        for target in vendor.device_targets(device, machine, is_real=False):
            target["fingerprint"] |= {**versions, "platform": platform.name, "prepared_by": ort.__version__}
            if platform.obstacle:
                found["unavailable"][target["name"]] = platform.obstacle
            else:
                found["targets"].append({**target, "plugin": plugin})


def _digest(path: Path) -> str:
    return sha256_of_chunks(Payload(path).chunks())
