"""The reference step: compare the quantised source, and what the artifact gave, with the float model."""

import functools
import pickle
from pathlib import Path
from typing import Any

import onnx

from ep_context.compile.backends.interface import Values
from ep_context.compile.graph.runtime import RUNTIME_ERRORS, cpu_session, explain, run_session
from ep_context.compile.messages import (
    PREPARED_MODEL,
    REFERENCE_FOLDER,
    SOURCE_MODEL,
    OutputCost,
    QuantisingCost,
    ReferenceRequest,
)
from ep_context.compile.process.journal import Journal, Unfinished
from ep_context.compile.verify.reference import Case, Reference
from epcache_base.differences import INCOMPARABLE
from epcache_base.error_measure import Comparison, difference

_ENDS = {"crash": "crashes", "memory": "runs out of memory"}


def keep_outputs(case: Case, outputs: Values) -> None:
    """Leave the artifact's outputs for this step, which then need not run it again."""
    with _outputs_file(case).open("wb") as file:
        pickle.dump({name: outputs[name] for name in case.compared}, file, protocol=5)


def kept_outputs(case: Case) -> Values:
    """Return what `keep_outputs` has saved."""
    outputs: Values = pickle.loads(_outputs_file(case).read_bytes())
    return outputs


def run(request: ReferenceRequest) -> QuantisingCost:
    """Return each output's worst errors over the request's own samples, or else over the generated inputs."""
    folder = Path(request["model"]["folder"])
    journal = Journal(folder, request["deadline"])
    source = Reference(request, onnx.load(folder / PREPARED_MODEL, load_external_data=False), journal)
    cases = source.cases(generated=request["generate"], samples=True)
    # Beside the compiled result, only on what that ran. Silence and the like say nothing of a quantiser's cost.
    ran = [case for case in cases if case.name in request["finished"]]
    cases = [case for case in ran or cases if case.variation is None] or ran
    session = functools.cache(lambda: cpu_session(folder / REFERENCE_FOLDER / SOURCE_MODEL))

    def compare(case: Case) -> dict[str, OutputCost] | str:
        try:
            return _costs(session(), case, request)
        except RUNTIME_ERRORS as error:
            return f"fails: {explain(error)}"

    found: QuantisingCost = {"outputs": {}, "cases": [], "left_out": source.left_out}
    for case in cases:
        name = f"{request['round']} reference {case.name}"
        outcome = journal.attempt(name, functools.partial(compare, case), seconds=request["source_seconds"])
        if isinstance(outcome, Unfinished):
            outcome = _ENDS.get(outcome.cause, "does not finish in the proof's time (proof_timeout)")
        if isinstance(outcome, str):
            found["left_out"].append(f"{case.label}: the reference {outcome}")
            continue
        found["cases"].append(case.summary["description"])
        for output, cost in outcome.items():
            if cost["quantising"] < INCOMPARABLE:
                found["outputs"][output] = _worse(found["outputs"].get(output, cost), cost)
            else:
                found["left_out"].append(
                    f"{case.label}: the reference's {output!r} has another shape, or NaN elsewhere"
                )
    return found


def _costs(session: Any, case: Case, request: ReferenceRequest) -> dict[str, OutputCost]:
    feed, quantised = case.read()
    floats = run_session(session, feed)
    compiled = kept_outputs(case) if case.name in request["finished"] else None
    on_cpu = Comparison(is_generated=case.samples is None)
    on_target = on_cpu._replace(is_half=request["recipe"]["precision"] == "f16")
    return {
        name: {
            "quantising": difference(quantised[name], floats[name], on_cpu)["error"],
            "compiling": difference(compiled[name], quantised[name], on_target)["error"] if compiled else None,
            "total": difference(compiled[name], floats[name], on_target)["error"] if compiled else None,
        }
        for name in case.compared
    }


def _worse(one: OutputCost, other: OutputCost) -> OutputCost:
    def larger(*errors: float | None) -> float | None:
        return max((error for error in errors if error is not None), default=None)

    return {
        "quantising": max(one["quantising"], other["quantising"]),
        "compiling": larger(one["compiling"], other["compiling"]),
        "total": larger(one["total"], other["total"]),
    }


def _outputs_file(case: Case) -> Path:
    return case.folder / f"{case.name}.outputs"
