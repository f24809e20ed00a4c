"""Open a plugin provider, and have it compile. Each caller passes its own ONNX Runtime, as `ort`."""

import platform
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from epcache_base.protobuf import records

PREFERENCE = ("npu", "gpu", "cpu")
"""The kinds of device, the best first."""
_METADATA = 14
# One Relu, to compile: only a compiled model tells which instruction set the provider builds for.
_TINY_MODEL = bytes.fromhex(
    "08093a330a0c0a0178120179220452656c751201675a0f0a0178120a0a08080112040a020801620f0a0179120a0a08080112040a020801"
    "42040a001012"
)


def device_kind(device: Any) -> str:
    """Return `cpu`, `gpu` or `npu` for one of ONNX Runtime's devices."""
    return str(device.device.type.name).lower()


def register_library(ort: Any, registration: str, library: str) -> list[Any]:
    """Register a plugin's library, and return the devices that it has."""
    ort.register_execution_provider_library(registration, library)
    return [device for device in ort.get_ep_devices() if device.ep_metadata.get("library_path") == library]


def open_on_provider(ort: Any, model: Path | bytes, options: Any, provider: str) -> Any:
    """Open a session whose `options` name a device of `provider`. It raises rather than fall back on the CPU."""
    session = ort.InferenceSession(model_argument(model), options, enable_fallback=False)
    if provider not in session.get_providers():
        raise RuntimeError(f"{provider} took no part of the model")
    return session


def compile_to_file(
    ort: Any, model: Path | bytes, options: Any, output: Path, *, optimisation: int, large_bytes: int = 1024
) -> None:
    """Write an EPContext model in the separate form. It succeeds even if the provider takes no node.

    The weights of nodes on the CPU go into a file beside `output`, from a size of `large_bytes` on.
    """
    ort.ModelCompiler(
        options,
        model_argument(model),
        external_initializers_file_path=f"{output.stem}.data",
        external_initializers_size_threshold=large_bytes,
        graph_optimization_level=ort.GraphOptimizationLevel(optimisation),
    ).compile_to_file(str(output))


def configure(options: Any, entries: Mapping[str, str], log_level: int) -> Any:
    """Set a session's configuration and the level of its log, and return `options`."""
    options.log_severity_level = log_level
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    return options


def sample_compatibility(ort: Any, options: Any, provider: str) -> str:
    """Return the compatibility string of what the device in `options` compiles; empty if it writes none."""
    compiled = ort.ModelCompiler(options, _TINY_MODEL, embed_compiled_data_into_model=True).compile_to_bytes()
    # ONNX Runtime can read that only from 1.25 on.
    for entry in (each for each in records(compiled, 0, len(compiled)) if each.number == _METADATA):
        key, *value = (compiled[each.body : each.end].decode() for each in records(compiled, entry.body, entry.end))
        if key == f"ep_compatibility_info.{provider}":
            return "".join(value)
    return ""


def this_platform() -> str:
    """Return the system and the architecture, such as `linux-x86_64`."""
    return f"{platform.system()}-{platform.machine()}".lower()


def is_emulated() -> bool:
    """Return whether a user-mode emulator runs this process, which makes its timings worthless."""
    if sys.platform == "win32":  # a plugin has a real device only in a process of the machine's own architecture
        return False
    # qemu hides its name for the process, but not for a thread.
    thread = Path(f"/proc/self/task/{threading.get_native_id()}/exe")
    try:
        return thread.readlink() != Path("/proc/self/exe").readlink()
    except OSError:  # a real kernel has both
        return True


def model_argument(model: Path | bytes) -> str | bytes:
    """Return a model as every release of ONNX Runtime takes it."""
    return model if isinstance(model, bytes) else str(model)


def lasting_details(metadata: Mapping[str, str]) -> dict[str, str]:
    """Return a device's metadata without what changes while the software stays the same."""
    volatile = ("LUID", "UUID", "PCI_INFO", "MEM_SIZE", "MEMORY_STATISTICS", "THERMAL")
    return {
        key: value
        for key, value in metadata.items()
        if not (key == "library_path" or key.startswith("RANGE_FOR") or key.upper().endswith(volatile))
    }
