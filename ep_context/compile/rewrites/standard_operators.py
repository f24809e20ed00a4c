"""Operators of the ONNX standard in other operators: by ONNX's own definition, or around what kernels do badly.

Far below zero, a float16 kernel's exponent may wrap around. Where a function is flat there, a floor under its input
changes no result, and also keeps a compiler from fusing a `Tanh` into the layer before it, as a coarse table.
"""

import numpy as np
import onnx
from onnx import TensorProto, inliner

from ep_context.compile.graph.names import rename_values
from ep_context.compile.rewrites.replacement import Replacement
from ep_context.walk import subgraphs

_LOWEST_EXPONENT = -50
_HIGHEST_EXPONENT = 11
"""Its power still fits into float16."""


def floored_exponential(new: Replacement) -> bool:
    """Spell the node as itself, after a floor on its input."""
    node = new.node
    new.add(node.op_type, _floored(new, node.input[0], like=node.input[0]), output=node.output[0])
    return True


def spelled_out_sigmoid(new: Replacement) -> bool:
    """Spell it as 1 / (1 + exp(-x)), whose error shrinks with its value. It gives no less than 0.00002."""
    (x,), (y,) = new.node.input, new.node.output
    one, highest = (np.array(number, new.dtype(x)) for number in (1, _HIGHEST_EXPONENT))
    exponent = new.add("Min", _floored(new, new.add("Neg", x), like=x), highest)
    new.add("Div", one, new.add("Add", new.add("Exp", exponent), one), output=y)
    return True


def _floored(new: Replacement, exponent: str, *, like: str) -> str:
    """Add the floor on an exponent that has the type of the model's value `like`, and return its output."""
    return new.add("Max", exponent, np.array(_LOWEST_EXPONENT, new.dtype(like)))


def gathered_booleans(new: Replacement) -> bool:
    """Spell a `GatherND` of booleans, with which transformers makes its masks, as a flat one of integers."""
    (table, indices), (y,) = new.node.input, new.node.output
    shapes = [new.shape(name) for name in (table, indices, y)]
    is_fixed = all(shape and all(isinstance(size, int) for size in shape) for shape in shapes)
    if not is_fixed or new.dtype(table) != np.bool_ or new.attributes.get("batch_dims"):
        return False
    places = new.add("Reshape", indices, [-1, shapes[1][-1]])
    found = new.add("GatherND", new.add("Cast", table, to=TensorProto.INT32), places)
    new.add("Cast", new.add("Reshape", found, shapes[2]), to=TensorProto.BOOL, output=y)
    return True


def dynamic_quantize_linear(new: Replacement) -> bool:
    """Spell it as ONNX Runtime's CPU kernel computes it. ONNX's definition leaves out an input of zeros."""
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


def expand_function(new: Replacement) -> bool:
    """Spell the node as ONNX defines it. Returns False if there is no definition in flat, standard operators."""
    node = new.node
    try:
        called = [(node.domain, node.op_type)]
        graph = inliner.inline_selected_functions(new.as_model([node]), called, inline_schema_functions=True).graph
    except (RuntimeError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    if any(inner.op_type == node.op_type or inner.domain or any(subgraphs(inner)) for inner in graph.node):
        return False
    made = (name for inner in graph.node for name in inner.output if name and name not in node.output)
    rename_values(graph, {name: new.new_name() for name in made})
    for inner in graph.node:
        inner.name = new.new_name()
        if inner.op_type == "Exp" and node.op_type.endswith("Softmax"):
            inner.input[0] = _floored(new, inner.input[0], like=node.input[0])
        new.nodes.append(inner)
    return True
