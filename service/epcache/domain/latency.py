"""When a result's latency says something of a real device, and what measuring it may cost."""

from collections.abc import Collection, Sequence

from ep_context.compile.backends import vendor_for
from epcache.domain.targets import Plan
from epcache_client.protocol.builds import Phase

_RUNS_SHARE, _OPENING_SHARE = 0.05, 0.15
_LEAST_SECONDS = 2.0
_LEAST_HEAP = 192 << 20


def obstacle(plan: Plan, nodes_on_cpu: int, *, emulated: bool, variables: Collection[str]) -> str | None:
    """Return why no latency is given for `plan`. `variables` are the names in the service's environment."""
    target = plan.target
    if target["prover"] is None:
        return f"this machine has no device that runs {target['name']}"
    if emulated or target["prover"] == "emulator":
        return "it runs in an emulator here, whose time says nothing of the device"
    # These variables hold a vendor's code to a lower instruction set, and the CPU provider to none.
    if target["environment"] or any(name in variables for name in vendor_for(target["provider"]).inherited_variables):
        return f"this machine's CPU only imitates {target['name']}"
    if plan.build.memory_budget:
        return "under a memory budget, each run here loads the partitions anew"
    if target["prover"] != "provider" and nodes_on_cpu:
        return "the provider has no device here, and without it the nodes on the CPU run unoptimised"
    return None


def seconds_allowed(phases: Sequence[Phase]) -> float:
    """Return how long the runs of one side may take at the very most, after these phases of a job."""
    return max(_LEAST_SECONDS, _RUNS_SHARE * sum(phase.seconds for phase in phases))


def opening_seconds_allowed(phases: Sequence[Phase]) -> float:
    """Return how long the CPU provider may take to optimise the source and prepack its weights."""
    return max(_LEAST_SECONDS, _OPENING_SHARE * sum(phase.seconds for phase in phases))


def heap_allowed(phases: Sequence[Phase]) -> int:
    """Return the heap that the CPU provider may take: what the job has taken before, so that its peak stays."""
    return max(_LEAST_HEAP, *(phase.peak_heap_bytes for phase in phases))
