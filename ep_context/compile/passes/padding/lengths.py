"""How the length of an output follows from that of the inputs, as found by running the source."""

from collections.abc import Callable
from typing import NamedTuple


class Slice(NamedTuple):
    """An output keeps `(n + shift) // divide * multiply + add` places of an axis, where `n` is the size of `dim`.

    Any stack of strided convolutions and pools has that form, also if it is followed by upsampling.
    """

    axis: int
    dim: str
    shift: int = 0
    divide: int = 1
    multiply: int = 1
    add: int = 0

    def length(self, size: int) -> int:
        """Return how much of the axis is kept, for that size of the dimension."""
        return (size + self.shift) // self.divide * self.multiply + self.add


def last_where(holds: Callable[[int], bool], low: int, high: int) -> int | None:
    """Return the largest size from `low` to `high` at which `holds`, which it does up to some size; None if at none.

    It looks near `high` first, since each look is a run of the model and the answer is mostly there.
    """
    above, step = high + 1, 1
    while above > low and not holds(found := max(above - step, low)):
        above, step = found, step * 2
    if above <= low:
        return None
    while above - found > 1:
        middle = (found + above) // 2
        found, above = (middle, above) if holds(middle) else (found, middle)
    return found


def slice_for(axis: int, dim: str, length_at: Callable[[int], int], least: int, size: int) -> Slice:
    """Return the rule that the last two steps of an output's length suggest. It must be less at `least`."""
    full = length_at(size)
    last = last_where(lambda each: length_at(each) < full, least, size - 1) or least
    before = last_where(lambda each: length_at(each) < length_at(last), least, last - 1)
    # With only one step in reach, any period that leaves no room for a second will do.
    divide = size if before is None else last - before
    rule = Slice(axis, dim, -(last + 1) % divide, divide, full - length_at(last))
    return rule._replace(add=full - rule.length(size))
