"""Keep the functions that are flat far below zero away from what float16 kernels do badly.

There, a kernel's exponent may wrap around. A floor under the input changes no result, and also keeps a compiler from
fusing a `Tanh` into the layer before it, as a coarse table.
"""

import numpy as np

from ep_context.compile.passes.rewrites.replacement import Replacement

_LOWEST_EXPONENT = -50
_HIGHEST_EXPONENT = 11
"""Its power still fits into float16."""


def floored_exponential(new: Replacement) -> bool:
    """Spell the node as itself, after a floor on its input."""
    node = new.node
    new.add(node.op_type, floored(new, node.input[0], like=node.input[0]), output=node.output[0])
    return True


def spelled_out_sigmoid(new: Replacement) -> bool:
    """Spell it as 1 / (1 + exp(-x)), whose error shrinks with its value. It gives no less than 0.00002."""
    (x,), (y,) = new.node.input, new.node.output
    one, highest = (np.array(number, new.dtype(x)) for number in (1, _HIGHEST_EXPONENT))
    exponent = new.add("Min", floored(new, new.add("Neg", x), like=x), highest)
    new.add("Div", one, new.add("Add", new.add("Exp", exponent), one), output=y)
    return True


def floored(new: Replacement, exponent: str, *, like: str) -> str:
    """Add the floor on an exponent that has the type of the model's value `like`, and return its output."""
    return new.add("Max", exponent, np.array(_LOWEST_EXPONENT, new.dtype(like)))
