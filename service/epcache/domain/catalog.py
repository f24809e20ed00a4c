"""Which targets there are, by toolchain."""

from collections.abc import Iterable
from typing import Protocol

from ep_context.compile.messages import Probed, Target


class Catalog(Protocol):
    def toolchains(self) -> list[str]:
        """Return the toolchains' names."""

    def offer(self, toolchain: str, wanted: str | None = None) -> Probed:
        """Return a toolchain's targets. If one is `wanted` by name, the others may be left out."""


def merge(offers: Iterable[Probed]) -> Probed:
    """Join offers into one. Where they have the same name, the later one wins."""
    targets: dict[str, Target] = {}
    unavailable: dict[str, str] = {}
    aliases: dict[str, str] = {}
    for offer in offers:
        targets |= {target["name"]: target for target in offer["targets"]}
        unavailable |= offer["unavailable"]
        aliases |= offer["aliases"]
    unavailable = {name: reason for name, reason in unavailable.items() if name not in targets}
    return {"targets": list(targets.values()), "unavailable": unavailable, "aliases": aliases}
