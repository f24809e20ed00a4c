"""The activations, normalisations and products that ONNX Runtime's optimiser fuses, in the operators they came from."""

import math

import numpy as np
from onnx import TensorProto, helper

from ep_context.compile.rewrites.replacement import Replacement

FIRST_OPSET = 11
_LAYER_NORM_OPSET, _AXES_INPUT_OPSET = 17, 18
_SKIP_EPSILON, _PLAIN_EPSILON = 1e-12, 1e-5


def gelu(new: Replacement) -> bool:
    """Spell Gelu and BiasGelu as exporters do, which is the pattern that compilers know."""
    x, number = _biased(new), new.dtype(new.node.input[0]).type
    gate = new.add("Add", new.add("Erf", new.add("Div", x, number(math.sqrt(2)))), number(1))
    new.add("Mul", new.add("Mul", x, gate), number(0.5), output=new.node.output[0])
    return new.opset >= FIRST_OPSET


def fast_gelu(new: Replacement) -> bool:
    """Spell FastGelu, the approximation by `Tanh`."""
    x, number, slope = _biased(new), new.dtype(new.node.input[0]).type, math.sqrt(2 / math.pi)
    factor = new.add("Add", new.add("Mul", new.add("Mul", x, number(0.044715 * slope)), x), number(slope))
    gate = new.add("Add", new.add("Tanh", new.add("Mul", x, factor)), number(1))
    new.add("Mul", new.add("Mul", x, number(0.5)), gate, output=new.node.output[0])
    return new.opset >= FIRST_OPSET


def quick_gelu(new: Replacement) -> bool:
    """Spell QuickGelu, the approximation by `Sigmoid`."""
    (x,) = new.node.input
    gate = new.add("Sigmoid", new.add("Mul", x, new.dtype(x).type(new.attributes.get("alpha", 1.702))))
    new.add("Mul", x, gate, output=new.node.output[0])
    return new.opset >= FIRST_OPSET


def fused_matmul(new: Replacement) -> bool:
    """Spell FusedMatMul, a scaled product of operands that may be transposed."""
    operands = []
    for side, name in zip("AB", new.node.input, strict=True):
        axes = list(range(len(new.shape(name))))
        if not axes:
            return False
        if new.attributes.get(f"transBatch{side}"):
            axes = [*axes[1:-1], 0, axes[-1]]
        if new.attributes.get(f"trans{side}"):
            axes[-2:] = reversed(axes[-2:])
        operands.append(name if axes == sorted(axes) else new.add("Transpose", name, perm=axes))
    alpha = new.dtype(new.node.input[0]).type(new.attributes.get("alpha", 1))
    new.add("Mul", new.add("MatMul", *operands), alpha, output=new.node.output[0])
    return new.opset >= FIRST_OPSET


def simplified_layer_norm(new: Replacement) -> bool:
    """Spell SimplifiedLayerNormalization over the last axis."""
    x, scale = new.node.input
    is_last = new.attributes.get("axis", -1) in (-1, len(new.shape(x)) - 1)
    _normalise(new, x, scale, "", new.attributes.get("epsilon", _PLAIN_EPSILON), centred=False)
    return new.opset >= FIRST_OPSET and is_last and not any(new.node.output[1:])


def skip_layer_norm(new: Replacement) -> bool:
    """Spell SkipLayerNormalization, and its simplified form, which has no mean and no shift."""
    centred = new.node.op_type == "SkipLayerNormalization"
    x, skip, scale, *rest = new.inputs(5)
    shift, bias = rest if centred else ("", rest[0])
    _, mean, deviation, total = new.outputs(4)
    total = new.add("Add", new.add("Add", x, bias) if bias else x, skip, output=total)
    _normalise(new, total, scale, shift, new.attributes.get("epsilon", _SKIP_EPSILON), centred=centred)
    return new.opset >= FIRST_OPSET and not (mean or deviation)


def embed_layer_norm(new: Replacement) -> bool:
    """Spell EmbedLayerNormalization, which also counts the tokens that the mask shows."""
    ids, segments, words, places, kinds, scale, shift, mask, positions = new.inputs(9)
    _, lengths, total = new.outputs(3)
    terms = [new.add("Gather", words, ids)]
    if segments:
        terms = [new.add("Add", terms[0], new.add("Gather", kinds, segments))]
    terms.append(new.add("Gather", places, positions or new.add("Range", 0, new.size(ids, 1), 1)))
    total = new.add("Add", *terms, output=total)
    _normalise(new, total, scale, shift, new.attributes.get("epsilon", _SKIP_EPSILON), centred=True)
    if lengths:
        shown = new.add("Equal", mask, np.int32(1)) if mask else new.add("Less", ids, np.int32(0))
        ones = new.add("Cast", shown, to=TensorProto.INT32)
        if new.opset >= 13:
            new.add("ReduceSum", ones, [1], keepdims=0, output=lengths)
        else:
            new.add("ReduceSum", ones, axes=[1], keepdims=0, output=lengths)
    return new.opset >= FIRST_OPSET


def _biased(new: Replacement) -> str:
    x, bias = new.inputs(2)
    return new.add("Add", x, bias) if bias else x


def _normalise(new: Replacement, x: str, scale: str, shift: str, epsilon: float, *, centred: bool) -> None:
    """Make the node's first output from `x`, normalised over its last axis."""
    output, dtype = new.node.output[0], new.dtype(scale)
    if centred and new.opset >= _LAYER_NORM_OPSET:
        new.add("LayerNormalization", *filter(None, (x, scale, shift)), axis=-1, epsilon=epsilon, output=output)
        return

    def mean(value: str) -> str:
        if new.opset >= _AXES_INPUT_OPSET:
            return new.add("ReduceMean", value, [-1])
        return new.add("ReduceMean", value, axes=[-1])

    is_narrow = dtype.itemsize < 4  # the squares would overflow
    number = np.float32 if is_narrow else dtype.type
    x = new.add("Cast", x, to=TensorProto.FLOAT) if is_narrow else x
    x = new.add("Sub", x, mean(x)) if centred else x
    x = new.add("Div", x, new.add("Sqrt", new.add("Add", mean(new.add("Pow", x, number(2))), number(epsilon))))
    x = new.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype)) if is_narrow else x
    if shift:
        new.add("Add", new.add("Mul", x, scale), shift, output=output)
    else:
        new.add("Mul", x, scale, output=output)
