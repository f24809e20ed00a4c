"""Put a floor under the input of a function that is flat far below zero, which changes none of its results.

There, a float16 kernel's exponent may wrap around. The floor also keeps a compiler from fusing a `Sigmoid` or a `Tanh`
into the layer before it, as a coarse table.
"""

import numpy as np

from ep_context.compile.rewrites.replacement import Replacement

_LOWEST_EXPONENT = -50


def floored_exponential(new: Replacement) -> bool:
    """Spell the node as itself, after a floor on its input."""
    node = new.node
    new.add(node.op_type, floored(new, node.input[0], like=node.input[0]), output=node.output[0])
    return True


def floored(new: Replacement, exponent: str, *, like: str) -> str:
    """Add the floor on an exponent that has the type of the model's value `like`, and return its output."""
    return new.add("Max", exponent, np.array(_LOWEST_EXPONENT, new.dtype(like)))
