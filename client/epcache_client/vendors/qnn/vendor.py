"""QNN's plugin on an application's machine."""

import contextlib
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from epcache_client.vendors.interface import ProviderChoice, Vendor

_LIBRARY_STEM = "onnxruntime_providers_qnn"
_PART_NUMBER = Path("/sys/devices/soc0/machine")
# BACKEND:SDK:API:BLOB:ARCH:USER_DRIVER up to 2.4, and then v2:BACKEND:SDK:API:ARCHS:SOCS:VTCMS:USER_DRIVER.
_FORMATS = (r"\d+(?::[\d.]+){3}:(?P<arch>\d+):[01]", r"v2:\d+(?::[\d.]+){2}:(?P<arch>\d+)[\d,]*:(?P<soc>\d+)\b.*")
_SOCS = {"68": "30", "69": "36", "73": "43", "75": "57", "79": "69", "81": "87", "85": "103"}
_UNNAMED_ARCHS = ("85",)
_FIRST_OF_THE_NEW_LINE, _PAST_ALL_GENERATIONS = 73, 100


class Qnn(Vendor):
    provider = "QNNExecutionProvider"
    package = "onnxruntime_qnn"
    needs = "It needs a Snapdragon, or Linux on x86 for its emulator."
    # As in Microsoft's own recipes.
    npu_options = {"htp_performance_mode": "burst", "htp_graph_finalization_optimization_mode": "3"}
    run_time_options = {
        "htp_performance_mode": (
            "burst|balanced|default|(sustained_)?high_performance|low_balanced|((high|low|extreme)_)?power_saver"
        ),
        "qnn_context_priority": "[a-z_]{1,20}",
        "rpc_control_latency": "[0-9]{1,9}",
        "device_id": "[0-9]{1,3}",
        "enable_htp_shared_memory_allocator": "[01]",
        "enable_dx12_shared_memory_allocator": "[01]",
        "disable_file_mapped_weights": "[01]",
        "profiling_level": "off|basic|detailed",
        "profiling_file_path": None,
    }
    library_options = {"backend_path": "get_qnn_htp_path"}
    has_emulator = True
    can_rate_blobs = False  # its check reads the last session's provider, even a freed one, and can crash the process

    def owns(self, device: Any) -> bool:
        # The plugin takes whatever name it is registered under.
        return super().owns(device) or _LIBRARY_STEM in Path(device.ep_metadata.get("library_path") or "").name

    def choice_for(self, target: str, precision: str | None) -> ProviderChoice | None:
        if found := re.fullmatch(r"qnn-soc-([0-9]{1,3})", target):
            return ProviderChoice(self.provider, "npu", {"soc_model": found[1]})
        if target.startswith("qnn-soc-"):  # a part number, which the provider does not take; a real NPU knows its own
            return ProviderChoice(self.provider, "npu", {})
        arch = target.removeprefix("qnn-htp-v")
        if arch != target and arch in _SOCS:
            named = {} if arch in _UNNAMED_ARCHS else {"htp_arch": arch}
            return ProviderChoice(self.provider, "npu", {"soc_model": _SOCS[arch], **named})
        return None

    def on_this_system(self, options: dict[str, str], kind: str, libraries: Iterable[str | None]) -> dict[str, str]:
        stem = "QnnGpu" if kind == "gpu" else "QnnHtp"
        name = f"{stem}.dll" if sys.platform == "win32" else f"lib{stem}.so"
        beside = (Path(library).with_name(name) for library in libraries if library)
        path = next((str(path) for path in beside if path.is_file()), name)  # the loader may find a bare name
        return {key: value for key, value in options.items() if key != "backend_type"} | {"backend_path": path}

    def portable(self, options: Mapping[str, str], kind: str) -> dict[str, str]:
        others = {name: value for name, value in options.items() if name != "backend_path"}
        return others | {"backend_type": "htp" if kind == "npu" else kind}

    def hardware_in(self, compatibility: str, kind: str) -> dict[str, str | None]:
        matches = (re.fullmatch(pattern, compatibility) for pattern in _FORMATS)
        fields = next((found.groupdict() for found in matches if found), {})
        arch, soc = int(fields.get("arch", 0)), int(fields.get("soc", 0))
        return {"isa": f"v{arch}" if arch else None, "soc_model": str(soc) if soc else None}

    def distance(self, options: Mapping[str, str], device: Mapping[str, Any]) -> int | None:
        built, own = _generation(options), int((device.get("isa") or "v0")[1:])
        if device.get("soc_model") and device["soc_model"] == options.get("soc_model"):
            return 0
        if not (built and own):  # then loading it tells
            return _PAST_ALL_GENERATIONS
        runs = built <= own and (built >= _FIRST_OF_THE_NEW_LINE) == (own >= _FIRST_OF_THE_NEW_LINE)
        return 1 + own - built if runs else None

    def narrowness(self, options: Mapping[str, str]) -> int:
        built = _generation(options)
        return built if built >= _FIRST_OF_THE_NEW_LINE else _PAST_ALL_GENERATIONS + built

    def system_details(self, device: Any) -> dict[str, str]:
        # The plugin may tell only the generation.
        with contextlib.suppress(OSError):
            return {"part_number": _PART_NUMBER.read_text(errors="replace").strip()}
        name = device.device.metadata.get("Description")  # as Windows calls it
        return {"name": name} if name else {}


def _generation(options: Mapping[str, str]) -> int:
    """Return the generation that a result is built for; 0 if its options do not tell."""
    by_soc = next((arch for arch, soc in _SOCS.items() if soc == options.get("soc_model")), "0")
    return int(options.get("htp_arch", by_soc))
