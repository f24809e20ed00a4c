"""Judge one run of a compiled model. The proof and the search for a fault judge alike."""

from typing import TypedDict

from ep_context.compile.backends.interface import Runner
from ep_context.compile.journal import Unfinished
from ep_context.compile.messages import CheckRequest, Difference, Failure, failure_of
from ep_context.compile.runtime import RUNTIME_ERRORS, explain
from ep_context.compile.verify.compare import Comparison, difference
from ep_context.compile.verify.reference import Case

_MAX_SLOWDOWN = 200
"""How many times as long as the source a run on hardware may take before it counts as a hang."""


class Judged(TypedDict):
    differences: dict[str, Difference]
    failure: Failure | None


def judge(run: Runner, case: Case, request: CheckRequest) -> Judged:
    """Run one case, and return each output's difference from the source's, and the failure if there is one."""
    feed, expected = case.read()
    try:
        actual = run(feed)
    except RUNTIME_ERRORS as error:
        description = f"the result fails on {case.label}, which the source accepts: {explain(error)}"
        return {"differences": {}, "failure": failure_on(case, description)}
    comparison = Comparison(is_generated=case.samples is None, is_half=request["recipe"]["precision"] == "f16")
    differences = {
        name: difference(actual[name], wanted, comparison._replace(each_value=name in case.exact))
        for name, wanted in expected.items()
    }
    worst = max(differences, key=lambda name: differences[name]["error"], default=None)
    if worst is None or differences[worst]["error"] <= request["tolerance"]:
        return {"differences": {name: differences[name] for name in case.compared}, "failure": None}
    found = differences[worst]
    failure = failure_on(case, f"output {worst!r} differs from the source's on {case.label}: {found['description']}")
    return {"differences": differences, "failure": {**failure, "output": worst, "error": found["error"]}}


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
