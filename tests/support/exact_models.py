"""Models whose constants are exact, and the same in every test."""

import numpy as np
from onnx import TensorProto

from support.models import WIDTH, constant, model, node, value

INT64, MICROSOFT = TensorProto.INT64, "com.microsoft"


def weight(name, *shape, period=7):
    shape = shape or (WIDTH, WIDTH)
    return constant(name, (np.arange(np.prod(shape)) % period - 3).reshape(shape) / 8, np.float32)


def decoder():
    attention = {"domain": MICROSOFT, "num_heads": 1, "kv_num_heads": 1}
    nodes = [node("Cast", ["mask"], ["ones"], to=TensorProto.INT32), node("ReduceSum", ["ones"], ["total"], keepdims=0)]
    nodes += [node("ReduceSum", ["ones", "axis"], ["count"]), node("Sub", ["count", "one"], ["last"])]
    nodes += [node("Gather", ["table", "ids"], ["e"]), node("LayerNormalization", ["e", "gamma"], ["h"])]
    nodes += [node("GroupQueryAttention", [*"hhh", "k0", "v0", "last", "total"], ["a", "k1", "v1"], **attention)]
    nodes += [node("LayerNormalization", ["a", "gamma"], ["f"]), node("MatMul", ["f", "table"], ["y"])]
    constants = [weight("table"), weight("gamma", WIDTH), constant("axis", [1]), constant("one", 1, np.int32)]
    caches = [value(name, ("batch", 1, "past", WIDTH)) for name in ("k0", "v0", "k1", "v1")]
    inputs = [value("ids", ("batch", "length"), INT64), value("mask", ("batch", "all"), INT64), *caches[:2]]
    return model(nodes, constants, inputs, [value("y", ("batch", "length", WIDTH)), *caches[2:]], [MICROSOFT])
