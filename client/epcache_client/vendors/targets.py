"""What the built-in targets' names mean, so that they can be used with no server."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

OPENVINO, QNN = "OpenVINOExecutionProvider", "QNNExecutionProvider"
PLUGINS = {OPENVINO: "onnxruntime_ep_openvino", QNN: "onnxruntime_qnn"}
"""Each provider's package."""
ANY_CPU = "openvino-cpu"

DEFAULT_OPTIONS = {QNN: {"htp_performance_mode": "burst", "htp_graph_finalization_optimization_mode": "3"}}
"""For a provider's NPU, as in Microsoft's own recipes."""
RUN_TIME_OPTIONS: dict[str, dict[str, str | None]] = {
    QNN: {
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
}
"""The options that change no blob, each with the values that a server hands on. It names no path to a machine."""

_QNN_SOCS = {"68": "30", "69": "36", "73": "43", "75": "57", "79": "69", "81": "87", "85": "103"}
_UNNAMED_ARCHS = ("85",)


class ProviderChoice(NamedTuple):
    provider: str
    device: str
    options: dict[str, str]


def run_time_part(options: Mapping[str, Any], provider: str | None = None) -> dict[str, str]:
    """Return those of the options that act only at run time, for one provider or for any."""
    names = {name for each, own in RUN_TIME_OPTIONS.items() if provider in (None, each) for name in own}
    return {name: str(value) for name, value in options.items() if name in names}


def provider_for(target: str, precision: str | None) -> ProviderChoice | None:
    """Return the provider, device and options of a target; None for a name that only the server knows."""
    if found := re.fullmatch(r"openvino-(cpu|gpu|npu)(-.+)?", target):
        hint = {"INFERENCE_PRECISION_HINT": precision or ("f16" if found[1] == "npu" else "f32")}
        return ProviderChoice(OPENVINO, found[1], {"load_config": json.dumps({found[1].upper(): hint})})
    if found := re.fullmatch(r"qnn-soc-([0-9]{1,3})", target):
        return ProviderChoice(QNN, "npu", {"soc_model": found[1]})
    if target.startswith("qnn-soc-"):  # a part number, which the provider does not take; a real NPU knows its own
        return ProviderChoice(QNN, "npu", {})
    arch = target.removeprefix("qnn-htp-v")
    if arch != target and arch in _QNN_SOCS:
        named = {} if arch in _UNNAMED_ARCHS else {"htp_arch": arch}
        return ProviderChoice(QNN, "npu", {"soc_model": _QNN_SOCS[arch], **named})
    return None
