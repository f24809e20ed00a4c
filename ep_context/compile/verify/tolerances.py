"""How far an output may be off by default, given what rounding should cost it."""

MULTIPLE = 10
"""Sound results were seen within 6 times the expected error, and miscompiles over 300 times."""
FLOAT32_FLOOR, NARROW_FLOOR = 1e-3, 0.02
"""Vendors approximate functions such as `Exp`, which no model of rounding shows."""
UNQUESTIONED = 0.04
"""Up to here, an error that rounding explains passes. Beyond, the nodes that cause it are sought."""
FAINT_SCORES = 0.03
"""The same for scores that are faint on every input. Those of real inputs were seen nearly twice as far off."""
SUSPECT = 0.02
"""They are also sought if the expected error is above this. Real inputs were seen to cost three times as much."""
BLAMELESS = 0.05
"""Up to here, an error that rounding does not explain passes if a search finds no node to blame."""
SPREAD = 0.1
"""The most that rounding may cost where no node stands out as its cause."""
_OWN_MULTIPLE, _OWN_MARGIN = 3, 0.3


def tolerance(floor: float, expected: float, own: float, ceiling: float) -> float:
    """Return the default tolerance.

    `expected` is the error from the target's rounding, and counts up to `ceiling`. `own` is how far the source differs
    from itself on the CPU provider, which no repair can lessen.
    """
    beyond_spread = min(_OWN_MULTIPLE * own, own + _OWN_MARGIN)
    return max(floor, min(MULTIPLE * expected, ceiling), min(MULTIPLE * own, max(SPREAD, beyond_spread)))
