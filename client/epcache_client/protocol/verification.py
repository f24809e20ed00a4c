"""How much has been shown of a result: that its outputs are the source's, that it loads, or nothing."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

Verified = Literal["outputs", "load", "none"]
LEVELS: tuple[Verified, ...] = ("none", "load", "outputs")


class SelfTestFiles(NamedTuple):
    """What it takes to run one model's self-test, by the paths in its folder."""

    files: list[str]
    """The model and its blobs."""
    self_test: str
    provider_options: dict[str, str]


def least_of(levels: Iterable[Verified | None]) -> Verified:
    """Return what holds for all. What was not recorded, or is a later release's word, counts as nothing."""
    return min((each if each in LEVELS else "none" for each in levels), key=LEVELS.index)
