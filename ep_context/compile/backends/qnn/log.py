"""Read from the provider's verbose log why it takes no part in a node."""

import re
from collections.abc import Sequence

import onnx

from ep_context.compile.backends.plugin.log import tagged_in, untagged

_VERDICT = re.compile(r"Validation (PASSED|FAILED) for .*\n((?:\t.*\n?)*)")
_REASON = re.compile(r"REASON : (.+?)(?:\.(?=[A-Z])|$)", re.M)
_INVALID = re.compile(r"backendValidateOpConfig\(\) failed for node .* of type `(\w+)` with error code (\d+)")
_CONFIGURATION = "Qnn_OpConfig node name"
_TENSOR = re.compile(r"dataType=QNN_DATATYPE_(\w+) rank=(\d+)")
_LONE_QUANTISER = re.compile(r"QNN EP does not support a single Quantize/Dequantize node in a partition")


def listed_reasons(log: str, nodes: Sequence[onnx.NodeProto]) -> dict[int, str]:
    """Return the reason for each of the tagged `nodes` that fails the provider's validation, by its index."""
    reasons, start = dict[int, str](), 0
    for verdict in _VERDICT.finditer(log):
        before, start = log[start : verdict.start()], verdict.end()
        if verdict[1] == "FAILED" and (listed := _REASON.search(verdict[2])):
            for index in tagged_in(verdict[2]):
                reasons.setdefault(index, _invalid_configuration(before) or untagged(listed[1]))
    if lone := _LONE_QUANTISER.search(log):
        quantisers = (index for index, node in enumerate(nodes) if node.op_type.lower().endswith("quantizelinear"))
        reasons = dict.fromkeys(quantisers, lone[0]) | reasons
    return reasons


def _invalid_configuration(log: str) -> str | None:
    """Describe what the NPU's own library refused, if it did. The provider then lists only that something failed."""
    if not (invalid := _INVALID.search(log)):
        return None
    # The parameters, which come after the inputs and outputs, are tensors too.
    configuration = log[: invalid.start()].rpartition(_CONFIGURATION)[2].partition("node_params")[0]
    found = _TENSOR.findall(configuration)
    types = " and ".join(dict.fromkeys(kind for kind, _ in found))
    operands = f" on {types} of rank {max(int(rank) for _, rank in found)}" if found else ""
    return f"{invalid[1]}{operands} fails the NPU's validation with error {invalid[2]}"
