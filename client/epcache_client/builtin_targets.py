"""What the built-in targets' names mean, so that they can be used with no server."""

import json
import re
from typing import NamedTuple

OPENVINO, QNN = "OpenVINOExecutionProvider", "QNNExecutionProvider"
PLUGINS = {OPENVINO: "onnxruntime_ep_openvino", QNN: "onnxruntime_qnn"}
"""Each provider's package."""
ANY_CPU = "openvino-cpu"

_QNN_SOCS = {"68": "30", "69": "36", "73": "43", "75": "57", "79": "69", "81": "87", "85": "103"}
_UNNAMED_ARCHS = ("85",)


class ProviderChoice(NamedTuple):
    provider: str
    device: str
    options: dict[str, str]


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
