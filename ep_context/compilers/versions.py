"""Which OpenVINO a plugin package carries."""

from pathlib import Path


def bundled_openvino(plugin_folder: Path) -> str:
    """`libopenvino.so.2641` is OpenVINO 2026.4.1."""
    digits = next(plugin_folder.glob("libopenvino.so.[0-9][0-9][0-9][0-9]")).suffix[1:]
    return f"20{digits[:2]}.{digits[2]}.{digits[3]}"
