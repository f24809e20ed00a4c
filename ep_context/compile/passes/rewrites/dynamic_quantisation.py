"""DynamicQuantizeLinear as ONNX Runtime's CPU kernel computes it. ONNX's definition leaves out an input of zeros."""

import numpy as np
from onnx import TensorProto

from ep_context.compile.passes.rewrites.replacement import Replacement


def dynamic_quantize_linear(new: Replacement) -> bool:
    """Spell DynamicQuantizeLinear in plain operators, which is always possible."""
    (x,), (y, scale, zero_point) = new.node.input, new.node.output
    zero, one, top = np.float32(0), np.float32(1), np.float32(255)
    low = new.add("Min", new.add("ReduceMin", x, keepdims=0), zero)
    span = new.add("Sub", new.add("Max", new.add("ReduceMax", x, keepdims=0), zero), low)
    scale = new.add("Where", new.add("Equal", span, zero), one, new.add("Div", span, top), output=scale)
    offset = new.add("Round", new.add("Clip", new.add("Div", new.add("Neg", low), scale), zero, top))
    steps = new.add("Add", new.add("Round", new.add("Div", x, scale)), offset)
    new.add("Cast", new.add("Clip", steps, zero, top), to=TensorProto.UINT8, output=y)
    new.add("Cast", offset, to=TensorProto.UINT8, output=zero_point)
    return True
