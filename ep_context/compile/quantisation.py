"""Tell which nodes compute on quantised numbers, and so may round differently from the CPU provider."""

import onnx

_MARKS = ("quantize", "qlinear", "integer", "nbits", "qattention", "qgemm", "bnb4")


def is_quantised(node: onnx.NodeProto) -> bool:
    """Return whether the node's operator makes or reads quantised numbers."""
    return any(mark in node.op_type.lower() for mark in _MARKS)
