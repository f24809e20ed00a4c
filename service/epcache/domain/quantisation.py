"""What a quantisation depends on, and when what was compiled from it has kept to its budget."""

from collections.abc import Callable
from typing import TypeVar

from ep_context.compile.messages import Identity
from epcache.domain.keys import PIPELINE_VERSION
from epcache.domain.targets import calibration_digest
from epcache_base.digests import digest_of
from epcache_base.problems import Problem
from epcache_client.protocol.builds import Build
from epcache_client.protocol.reports import Quantisation
from epcache_client.protocol.spec import BuildSpec, Effect

SHARES_OF_BUDGET = (0.7, 0.4)
"""What the search aims at, since a vendor's arithmetic adds to the error. The second is for a result that misses."""
_SIZES = {*BuildSpec.fields_with(Effect.DIGEST), "buckets"}
_READ = set(BuildSpec.fields_for_passes()) - _SIZES - {"max_error"}
"""The quantiser runs the passes, so it gets all that they read but the sizes. The budget comes with its default."""

_Built = TypeVar("_Built")


class BudgetMissed(Problem):
    """The compiled result is further from the float model than `max_error`, though the model of rounding was not."""


def without_sizes(build: Build) -> Build:
    """Return the build with only what quantising reads, which is no size and no target."""
    return Build.model_construct(**build.model_dump(include={"model", "files", *_READ}))


def quantisation_key(build: Build, source: Identity, toolchain: str, share_of_budget: float) -> str:
    """Return what is equal for builds that can share a quantised model."""
    inputs = [source, calibration_digest(build.calibration), build.model_dump(include=_READ, exclude_defaults=True)]
    return digest_of(["quantised", PIPELINE_VERSION, toolchain, *inputs, build.error_budget, share_of_budget])


def within_budget(attempt: Callable[[float], _Built], log: Callable[[str], None]) -> _Built:
    """Return the first attempt that keeps to its budget, each aiming at less of it, or raise the nearest miss."""
    misses = []
    for share_of_budget in SHARES_OF_BUDGET:
        try:
            return attempt(share_of_budget)
        except BudgetMissed as missed:
            log(f"Once compiled, the error is {missed.extra['error']:.3g}, above max_error.\n")
            misses.append(missed)
    raise min(misses, key=lambda missed: missed.extra["error"])


def require_budget(report: Quantisation, target: str) -> None:
    """Raise `BudgetMissed` if the compiled result's error is above the budget."""
    if report.error > report.max_error:
        on_cpu = max(each.error for each in report.on_cpu.values())
        raise BudgetMissed(
            "max_error_exceeded",
            f"Quantising cannot keep the error within {report.max_error:g} on {target}. The best that it reached is "
            f"{report.error:.3g} once compiled, and {on_cpu:.3g} on the CPU provider. Raise max_error, or compile "
            "the float model.",
            error=report.error,
        )
