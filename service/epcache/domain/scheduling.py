"""Which pool of workers gets a task, and in which turn."""

import random
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ep_context.compile.hosts import is_agents
from ep_context.compile.messages import Probed
from epcache.domain.targets import Targets, merge
from epcache_base.problems import Problem, listing
from epcache_client.protocol.spec import DEFAULT_TOOLCHAIN, OpenModel

Offers = Mapping[str, Probed]
"""By toolchain."""


class Pool(NamedTuple):
    """Workers with the same targets and limits, which share a queue."""

    name: str
    offers: Offers
    slots: int
    """Of its live workers that take jobs."""
    options: list[str]
    """The options that its release knows."""


class Need(OpenModel):
    """What a worker must have to run a task."""

    toolchain: str
    target: str
    fingerprint: dict[str, str] | None
    """What the job was accepted for. Store formats 1 and 2 did not record it."""
    options: list[str]
    """The names of those that are set."""

    def shortfall(self, fingerprint: Mapping[str, str], known_options: Sequence[str]) -> str | None:
        """Return what is wrong with a worker that has the target with this fingerprint; None if nothing is."""
        if unknown := set(self.options).difference(known_options):
            return f"does not know {listing(sorted(unknown))}, which a later release of epcache added"
        pinned = self.fingerprint or fingerprint
        changed = sorted(name for name in {*pinned, *fingerprint} if pinned.get(name) != fingerprint.get(name))
        differences = [f"{name} {fingerprint.get(name)} in place of {pinned.get(name)}" for name in changed]
        return f"has {', and '.join(differences)}" if differences else None

    def workers_changed(self, shortfall: str) -> Problem:
        """Return the end of a task that no worker can run as it was accepted."""
        return Problem("workers_changed", f"The worker for {self.target} now {shortfall}. Submit the job again.")

    def no_worker_came(self, seconds: float) -> Problem:
        """Return the end of a task that has waited in vain for a worker."""
        return Problem(
            "no_worker",
            f"The last worker for {self.target} with the toolchain {self.toolchain!r} has gone, and none has joined in "
            f"{seconds:g} s (worker_wait). Start one with `epcache worker`, and submit the job again.",
        )


class FleetCatalog:
    """What the workers have announced. Where they differ on a target, the last pool counts."""

    def __init__(self, read_pools: Callable[[], Sequence[Pool]]) -> None:
        self._read_pools = read_pools

    def toolchains(self) -> list[str]:
        """Return the names of all pools' toolchains."""
        return sorted({name for pool in self._read_pools() for name in pool.offers})

    def offer(self, toolchain: str, wanted: str | None = None) -> Probed:
        """Return all pools' targets in `toolchain`. Raises `no_worker` or `unknown_toolchain` if no pool has it."""
        if offers := [pool.offers[toolchain] for pool in self._read_pools() if toolchain in pool.offers]:
            return merge(offers)
        if toolchain == DEFAULT_TOOLCHAIN:
            raise Problem("no_worker", "No worker has joined yet. Start one with `epcache worker`.")
        known = listing(self.toolchains())
        raise Problem("unknown_toolchain", f"No worker has the toolchain {toolchain!r}, only {known}.")


class Match(NamedTuple):
    """How the live pools stand to a need."""

    able: list[Pool]
    shortfalls: list[str]
    """Of the other pools that have the target."""

    def choose(self, load: Mapping[str, int]) -> str | None:
        """Return the name of the able pool with the fewest tasks for each slot; None if there is none."""
        # By chance among equals, or a pool that hands every task back could be chosen for ever.
        pools = random.sample(self.able, len(self.able))
        return min(pools, key=lambda pool: load.get(pool.name, 0) / pool.slots).name if pools else None


def match(need: Need, pools: Sequence[Pool]) -> Match:
    """Return the live pools that can run a task, and what is wrong with the others that have its target."""
    found = Match([], [])
    for pool in pools:
        if pool.slots and (fingerprint := _fingerprint_in(pool, need)):
            if shortfall := need.shortfall(fingerprint, pool.options):
                found.shortfalls.append(shortfall)
            else:
                found.able.append(pool)
    return found


def require_worker(need: Need, pools: Sequence[Pool]) -> None:
    """Raise `no_worker` unless a live pool can run the task."""
    found = match(need, pools)
    if not found.able:
        nearest = f" The one that has the target {found.shortfalls[0]}." if found.shortfalls else ""
        raise Problem(
            "no_worker",
            f"No live worker builds {need.target} with the toolchain {need.toolchain!r}, and the result is not "
            f"cached.{nearest} Start one with `epcache worker`.",
        )


def next_turn(last_running: int | None, first_waiting: int | None, own_last: int | None) -> int:
    """Return the priority of a namespace's next task in a queue, given the turns that are there. Lower goes first.

    Each namespace has one task in each turn, starting from the turn that the queue has reached. So a newcomer waits
    for the rest of that turn and for its own, and a task that is run again keeps a turn that has already come.
    """
    reached = max(last_running or 0, (first_waiting or 1) - 1)
    return max(reached, own_last or 0) + 1


def superseded(pools: Sequence[Pool]) -> list[str]:
    """Return the names of the pools with no live worker whose every target a later pool has too.

    Any other must stay, since a hit needs its target's fingerprint and no worker.
    """
    later: set[tuple[str, str]] = set()
    names = []
    for pool in reversed(pools):
        own = {(toolchain, target["name"]) for toolchain, offer in pool.offers.items() for target in offer["targets"]}
        if not pool.slots and own <= later:
            names.append(pool.name)
        later |= own
    return names


def _fingerprint_in(pool: Pool, need: Need) -> dict[str, str] | None:
    if need.fingerprint and is_agents(need.fingerprint):  # any worker can drive an agent
        return need.fingerprint
    try:
        return Targets(FleetCatalog(lambda: [pool]), {}).find(need.target, need.toolchain)["fingerprint"]
    except Problem:
        return None
