"""What the error measure returns. It needs no NumPy, since the serving process handles these too."""

from typing import TypedDict

INCOMPARABLE = 1e30
"""The error of outputs that differ in kind. No tolerance reaches it, and unlike infinity it is JSON."""


class Difference(TypedDict):
    error: float
    description: str
