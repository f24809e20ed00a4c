"""Small models of any length, which padding leaves alone or changes in the ways that real ones do."""

import numpy as np
from onnx import TensorProto

from .models import constant, model, node, value, weight

WIDTH, VOCABULARY = 16, 50
_FLOAT = {"to": TensorProto.FLOAT}
_TEXT = ("batch", "length")
_BIASES = {
    "ones": ([node("Cast", ["mask"], ["m"], **_FLOAT), node("Sub", ["one", "m"], ["hidden"])], TensorProto.INT64),
    "inverted": ([node("Cast", ["mask"], ["hidden"], **_FLOAT)], TensorProto.BOOL),
    "additive": ([node("Div", ["mask", "far"], ["hidden"])], TensorProto.FLOAT),
    "pad id": ([node("Equal", ["ids", "pad"], ["m"]), node("Cast", ["m"], ["hidden"], **_FLOAT)], None),
    "none": ([node("Cast", ["ids"], ["m"], **_FLOAT), node("Sub", ["m", "m"], ["hidden"])], None),
}


def encoder(mask="ones", pooled="first", positions=False, width=WIDTH):
    """One layer of attention. It gives a state for each token, and one for the whole text."""
    hiding, kind = _BIASES[mask]
    nodes = [
        *hiding,
        node("Mul", ["hidden", "far"], ["flat_bias"]),
        node("Unsqueeze", ["flat_bias", "axis"], ["bias"]),
        node("Gather", ["table", "ids"], ["words" if positions else "h"]),
        *([node("Gather", ["places", "position_ids"], ["p"]), node("Add", ["words", "p"], ["h"])] * positions),
        node("MatMul", ["h", "w"], ["q"]),
        node("Transpose", ["h"], ["k"], perm=[0, 2, 1]),
        node("MatMul", ["q", "k"], ["scores"]),
        node("Add", ["scores", "bias"], ["masked"]),
        node("Softmax", ["masked"], ["shares"]),
        node("MatMul", ["shares", "q"], ["states"]),
        node("Gather", ["states", "zero"], ["pooled"], axis=1)
        if pooled == "first"
        else node("ReduceMean", ["states", "axis"], ["pooled"], keepdims=0),
    ]
    constants = [weight("table", VOCABULARY, width), weight("w", width, width), weight("places", 12, width)]
    constants += [constant("one", 1, "f4"), constant("far", -1e4, "f4")]
    constants += [constant("axis", [1]), constant("zero", 0), constant("pad", 7)]
    read = {name for each in nodes for name in each.input}
    inputs = [value(name, _TEXT, TensorProto.INT64) for name in ("ids", "position_ids") if name in read]
    inputs += [value("mask", _TEXT, kind)] if kind else []
    outputs = [value("states", (*_TEXT, width)), value("pooled", ("batch", width))]
    return model(nodes, [each for each in constants if each.name in read], inputs, outputs)


def text(batch, length, seed=0):
    ids = np.random.default_rng([length, seed]).integers(0, VOCABULARY, (batch, length))
    return {"ids": ids, "mask": np.ones_like(ids)}


def audio(*more, constants=()):
    """Two strided convolutions, and then `more`, which reads `frames`."""
    nodes = [node("Conv", ["sound", "a"], ["h"], strides=[3]), node("Conv", ["h", "b"], ["frames"], strides=[2]), *more]
    constants = [weight("a", 4, 1, 5), weight("b", 4, 4, 3), *constants]
    return model(nodes, constants, [value("sound", ("batch", 1, "length"))], [value(nodes[-1].output[0], None)])
