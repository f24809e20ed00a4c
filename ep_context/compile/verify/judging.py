"""Judge one run of a compiled model. The proof and the search for a fault judge alike."""

from typing import TypedDict

from ep_context.compile.backends.interface import Runner
from ep_context.compile.journal import Unfinished
from ep_context.compile.messages import INCOMPARABLE, CheckRequest, Difference, Failure
from ep_context.compile.runtime import RUNTIME_ERRORS, explain
from ep_context.compile.verify.compare import Standard, difference
from ep_context.compile.verify.reference import Case

_SLOWEST = 200
"""How many times as long as the source a run on hardware may take before it counts as a hang."""


class Judged(TypedDict):
    differences: dict[str, Difference]
    failure: Failure | None


def judge(run: Runner, case: Case, request: CheckRequest) -> Judged:
    feed, expected = case.read()
    try:
        actual = run(feed)
    except RUNTIME_ERRORS as error:
        description = f"the result fails on {case.label}, which the source accepts: {explain(error)}"
        return {"differences": {}, "failure": failure_on(case, description)}
    standard = Standard(is_generated=case.samples is None, is_half=request["recipe"]["precision"] == "f16")
    differences = {
        name: difference(actual[name], wanted, standard._replace(each_value=name in case.exact))
        for name, wanted in expected.items()
    }
    worst = max(differences, key=lambda name: differences[name]["error"], default=None)
    if worst is None or differences[worst]["error"] <= request["tolerance"]:
        return {"differences": {name: differences[name] for name in case.compared}, "failure": None}
    found = differences[worst]
    failure = failure_on(case, f"output {worst!r} differs from the source's on {case.label}: {found['description']}")
    return {"differences": differences, "failure": {**failure, "output": worst, "error": found["error"]}}


def patience(case: Case, request: CheckRequest) -> float | None:
    """Return for how many seconds a run may go on before it counts as a hang. An emulator may take any time."""
    return None if request["prover"] == "emulator" else request["source_seconds"] + _SLOWEST * case.seconds


def failure_on(case: Case | None, description: str) -> Failure:
    """Return a failure of a run on `case`; without one, of the load."""
    return {
        "code": "output_mismatch" if case else "load_failed",
        "description": description,
        "case": case.name if case else None,
        "samples": case.samples if case else None,
        "output": None,
        "error": INCOMPARABLE,
    }


def load_failure(error: Exception) -> Failure:
    return failure_on(None, f"the result does not load: {explain(error)}")


def describe_end(outcome: Unfinished) -> str:
    return f"crashes ({outcome.detail})" if outcome.cause == "crash" else "does not finish"
