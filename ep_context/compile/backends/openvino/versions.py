"""What goes with each version of OpenVINO's plugin."""

import re
from pathlib import Path


def bundled_openvino(plugin_folder: Path) -> str:
    """Return the version of OpenVINO in the plugin's folder: `libopenvino.so.2641` is 2026.4.1."""
    digits = next(plugin_folder.glob("libopenvino.so.[0-9][0-9][0-9][0-9]")).suffix[1:]
    return f"20{digits[:2]}.{digits[2]}.{digits[3]}"


def requirement_in(compatibility: str, field: str) -> str | None:
    """Return a field of OpenVINO's own part of a compatibility string: `ov`, `isa` or `npu`."""
    found = re.search(rf'[;\[]{field}=([^;"\]]+)', compatibility)
    return found[1] if found else None


def container_format(plugin: str) -> str:
    """Return the version of the container that a version of the plugin reads."""
    return "1.1" if tuple(map(int, plugin.split(".")[:2])) >= (1, 8) else "1.0"


def newest_runtime_for(plugin: str) -> str | None:
    """Return the newest ONNX Runtime that loads a version of the plugin; None if there is no limit.

    These declare no upper bound, but call an experimental function that ONNX Runtime 1.31 dropped.
    """
    return "1.30.0" if plugin in ("1.7.0", "1.8.0") else None
