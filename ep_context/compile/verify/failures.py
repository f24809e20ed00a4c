"""What makes one run of a compiled model a failure. The proof and the search for a fault judge alike."""

from collections.abc import Callable, Mapping

from ep_context.compile.graph.runtime import RUNTIME_ERRORS, explain
from ep_context.compile.messages import CheckRequest, Failure, failure_of
from ep_context.compile.process.journal import Unfinished
from ep_context.compile.verify.reference import Case
from epcache_base.differences import Difference

Differences = dict[str, Difference]
Judged = tuple[Differences, Failure | None]
"""How far each value is off, or the failure that kept the run from showing that."""

_MAX_SLOWDOWN = 200
"""How many times as long as the source a run on hardware may take before it counts as a hang."""


def judged(case: Case, compare: Callable[[], Differences]) -> Judged:
    """Return what `compare` finds on the case, or that the run failed."""
    try:
        return compare(), None
    except RUNTIME_ERRORS as error:
        return {}, failure_on(case, f"the result fails on {case.label}, which the source accepts: {explain(error)}")


def beyond(found: Mapping[str, Difference], tolerances: Mapping[str, float]) -> list[str]:
    """Return the values that are further off than their tolerance, the worst first. Others are not judged."""
    names = [name for name in found if name in tolerances and found[name]["error"] > tolerances[name]]
    return sorted(names, key=lambda name: -found[name]["error"] / tolerances[name])


def mismatch(case: Case, found: Differences, tolerances: dict[str, float], outputs: set[str]) -> Failure | None:
    """Return the failure for the worst value that is beyond its tolerance, if one is."""
    for name in beyond(found, tolerances)[:1]:
        what, error = "output" if name in outputs else "the inner value", found[name]["error"]
        failure = failure_on(
            case, f"{what} {name!r} differs from the source's on {case.label}: {found[name]['description']}"
        )
        return {**failure, "output": name, "error": error, "tolerances": tolerances}
    return None


def hang_timeout(case: Case, request: CheckRequest) -> float | None:
    """Return for how many seconds a run may go on before it counts as a hang. An emulator may take any time."""
    return None if request["prover"] == "emulator" else request["source_seconds"] + _MAX_SLOWDOWN * case.seconds


def failure_on(case: Case | None, description: str) -> Failure:
    """Return a failure of a run on `case`; without one, of the load."""
    if case is None:
        return failure_of("load_failed", description)
    return {**failure_of("output_mismatch", description), "case": case.name, "samples": case.samples}


def load_failure(error: Exception) -> Failure:
    """Return the failure for a result that does not load."""
    return failure_on(None, f"the result does not load: {explain(error)}")


def describe_end(outcome: Unfinished) -> str:
    """Return how unfinished work ended, as the predicate of a sentence."""
    return f"crashes ({outcome.detail})" if outcome.cause == "crash" else "does not finish"
