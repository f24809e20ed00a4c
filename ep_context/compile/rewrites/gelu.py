"""Spell `Gelu`, or the `Erf` in an exporter's spelling of it, so that no compiler gives it to a coarse kernel."""

import numpy as np

from ep_context.compile.rewrites.replacement import Replacement
from ep_context.compile.rewrites.standard_operators import expand_function

_ERF_POLYNOMIAL = (-0.0017865, 0.104081, 1.128143)
"""In the square of x, highest power first. Times x, it is a minimax fit of atanh(erf(x))."""
_ERF_FLAT = 4
"""From here `Erf` is 1, and further out the polynomial would turn back."""


def spelled_out_erf(new: Replacement) -> bool:
    """Spell it by `Tanh`, to within 0.00004."""
    (x,), (y,) = new.node.input, new.node.output
    if new.dtype(x).kind != "f":
        return False
    _erf(new, x, like=x, output=y)
    return True


def spelled_out_gelu(new: Replacement) -> bool:
    """Spell it with that `Erf`, unless it asks for an approximation of its own."""
    if new.attributes.get("approximate", b"none") != b"none":
        return expand_function(new)
    (x,), (y,) = new.node.input, new.node.output
    one, half, root = (np.array(number, new.dtype(x)) for number in (1, 0.5, 0.5**0.5))
    gate = new.add("Add", _erf(new, new.add("Mul", x, root), like=x), one)
    new.add("Mul", new.add("Mul", x, half), gate, output=y)
    return True


def _erf(new: Replacement, x: str, *, like: str, output: str = "") -> str:
    low, high, a, b, c = (np.array(number, new.dtype(like)) for number in (-_ERF_FLAT, _ERF_FLAT, *_ERF_POLYNOMIAL))
    x = new.add("Min", new.add("Max", x, low), high)
    square = new.add("Mul", x, x)
    factor = new.add("Add", new.add("Mul", new.add("Add", new.add("Mul", square, a), b), square), c)
    return new.add("Tanh", new.add("Mul", factor, x), output=output)
