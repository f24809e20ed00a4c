"""Which pool of workers gets a job."""

import random
from collections import Counter
from collections.abc import Callable, Sequence

from epcache.domain.errors import Problem
from epcache.domain.targets import listed_name
from epcache.store.fleet import Fleet, Offers, Pool
from epcache_client.wire import Build


def need_of(build: Build) -> str:
    return f"{build.toolchain} {listed_name(build.target)}"


def fingerprint_for(need: str, offers: Offers) -> dict[str, str] | None:
    toolchain, name = need.split()
    targets = offers[toolchain]["targets"] if toolchain in offers else []
    return next((target["fingerprint"] for target in targets if target["name"] == name), None)


def able_pools(need: str, pools: Sequence[Pool]) -> list[Pool]:
    """During an upgrade, only those that agree with the newest, under whose keys results are looked up."""
    able = [pool for pool in pools if pool.slots and fingerprint_for(need, pool.offers)]
    return [pool for pool in able if fingerprint_for(need, pool.offers) == fingerprint_for(need, able[-1].offers)]


def require_workers(builds: Sequence[Build], fleet: Fleet) -> None:
    pools = fleet.pools()
    for build in builds:
        if not able_pools(need_of(build), pools):
            raise Problem(
                "no_worker",
                f"No live worker builds {build.target} with the toolchain {build.toolchain!r}, and the result is not "
                "cached. Start one with `epcache worker`.",
            )


def route_jobs(fleet: Fleet, enqueue: Callable[[str, str, str, int], None], only_pool: str | None) -> None:
    """Give each waiting job a ticket in the least busy able pool's queue. Any number of workers may do this at once."""
    if not (waiting := fleet.waiting()):
        return
    pools = fleet.pools()
    if deserted := {job.pool for job in waiting} - {None, *(pool.name for pool in pools if pool.slots)}:
        fleet.unroute(deserted)
        waiting = fleet.waiting()
    load: Counter[str] | None = None
    able = {need: able_pools(need, pools) for need in {job.need for job in waiting}}
    for job in waiting:
        choices = [pool for pool in pools if pool.name == only_pool] if only_pool else able[job.need]
        if job.pool is None and choices:
            busy = load = fleet.load() if load is None else load
            # By chance among equals, or a pool that declines every job could be chosen for ever.
            pool = min((busy[each.name] / max(each.slots, 1), random.random(), each.name) for each in choices)[2]
            # The ticket first: if the process dies in between, the same ticket is only issued again.
            enqueue(pool, job.namespace, job.id, job.round)
            fleet.record_route(job, pool)
            load[pool] += 1
