"""ONNX Runtime as the host of a plugin."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnxruntime as ort

from ep_context.compile.backends.interface import Runner
from ep_context.compile.graph.runtime import run_session, session_options
from ep_context.compile.messages import Plugin, Target
from epcache_base.problems import ModelError


@functools.cache
def plugin_devices(registration: str, library: str) -> list[Any]:
    """Register a plugin library and return the devices that it adds."""
    ort.register_execution_provider_library(registration, library)
    return [device for device in ort.get_ep_devices() if device.ep_metadata.get("library_path") == library]


def plugin_options(target: Target, provider_options: Mapping[str, str], entries: Mapping[str, str]) -> Any:
    """Return session options that put the target's device first."""
    plugin = target["plugin"]
    devices = []
    if plugin:
        devices = [
            device
            for device in plugin_devices(plugin["registration"], plugin["library"])
            if device.ep_name == target["provider"]
            and plugin["device_metadata"].items() <= device.ep_metadata.items()
            and plugin["device_type"] == device_type(device)
        ]
    if not devices:
        raise ModelError("target_unavailable", f"The provider offers no device for {target['name']} here.")
    options = session_options(entries)
    options.add_provider_for_devices(devices[:1], dict(provider_options))
    return options


def open_with_plugin(model: Path, target: Target, provider_options: Mapping[str, str]) -> Runner:
    """Open a compiled model as an application would, but with no fallback to the CPU provider."""
    session = ort.InferenceSession(model, plugin_options(target, provider_options, {}), enable_fallback=False)
    if target["provider"] not in session.get_providers():
        raise RuntimeError(f"the session runs on {session.get_providers()}")
    return functools.partial(run_session, session)


def plugin_of(device: Any, registration: str, match: tuple[str, ...] = ()) -> Plugin:
    """Return how another process finds `device` again. `match` has the metadata keys that tell it from others."""
    return {
        "library": device.ep_metadata["library_path"],
        "registration": registration,
        "device_type": device_type(device),
        "device_metadata": {key: device.ep_metadata[key] for key in match},
    }


def device_type(device: Any) -> str:
    """Return `cpu`, `gpu` or `npu`."""
    return str(device.device.type.name).lower()
