"""What the client must know of Qualcomm's plugin: where its backend is, and what its compatibility string says."""

import contextlib
import re
import sys
from collections.abc import Iterable
from pathlib import Path

LIBRARY_STEM = "onnxruntime_providers_qnn"

_PART_NUMBER = Path("/sys/devices/soc0/machine")

# BACKEND:SDK:API:BLOB:ARCH:USER_DRIVER up to 2.4, and then v2:BACKEND:SDK:API:ARCHS:SOCS:VTCMS:USER_DRIVER.
_FORMATS = (r"\d+(?::[\d.]+){3}:(?P<arch>\d+):[01]", r"v2:\d+(?::[\d.]+){2}:(?P<arch>\d+)[\d,]*:(?P<soc>\d+)\b.*")


def backend_path(kind: str, plugin_libraries: Iterable[str | None]) -> str:
    """Return the backend for a kind of device, from beside the first of the plugin's libraries that has one.

    Otherwise it is the bare name that it has on this system, for the loader to find.
    """
    stem = "QnnGpu" if kind == "gpu" else "QnnHtp"
    name = f"{stem}.dll" if sys.platform == "win32" else f"lib{stem}.so"
    beside = (Path(library).with_name(name) for library in plugin_libraries if library)
    return next((str(path) for path in beside if path.is_file()), name)


def soc_details() -> dict[str, str]:
    """Return the SoC's part number where Linux tells it, since the plugin may tell only the generation."""
    with contextlib.suppress(OSError):
        return {"part_number": _PART_NUMBER.read_text(errors="replace").strip()}
    return {}


def hardware_in(compatibility: str) -> dict[str, str | None]:
    """Return a `Device`'s `isa` and `soc_model`. Each is None where the string has 0, or does not say."""
    matches = (re.fullmatch(pattern, compatibility) for pattern in _FORMATS)
    fields = next((found.groupdict() for found in matches if found), {})
    arch, soc = int(fields.get("arch", 0)), int(fields.get("soc", 0))
    return {"isa": f"v{arch}" if arch else None, "soc_model": str(soc) if soc else None}
