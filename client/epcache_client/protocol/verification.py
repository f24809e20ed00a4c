"""How much has been shown of a result: that its outputs are the source's, that it loads, or nothing."""

from collections.abc import Iterable
from typing import Literal

Verified = Literal["outputs", "load", "none"]
LEVELS: tuple[Verified, ...] = ("none", "load", "outputs")


def least_of(levels: Iterable[Verified | None]) -> Verified:
    """Return what holds for all. What was not recorded counts as nothing."""
    return min((each or "none" for each in levels), key=LEVELS.index)
