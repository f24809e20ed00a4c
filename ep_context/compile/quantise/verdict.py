"""The verdict step: hold what was compiled against the float model, on the inputs that calibration held out."""

import time
from collections.abc import Iterator

from ep_context.compile.backends import backend_for
from ep_context.compile.backends.interface import Values
from ep_context.compile.inputs.prepared_cases import PreparedCase
from ep_context.compile.messages import Compared, VerdictRequest
from ep_context.compile.quantise.adoption import leading_part
from ep_context.compile.quantise.agreement import agreements, usual_sizes
from ep_context.compile.verify.proof import Artifact
from ep_context.compile.verify.quantising_cost import kept_outputs
from ep_context.compile.verify.survey import Survey
from epcache_base.problems import ModelError


def run(request: VerdictRequest) -> Compared:
    """Return each output's agreement on as many inputs as there is time for. Those that the proof ran cost none."""
    survey, ends_at, count = Survey(request), time.monotonic() + request["seconds"], 0
    backend = backend_for(request["recipe"], request["route"], survey.folder)
    artifact = Artifact(survey, backend, keeps_outputs=True)
    numbers = range(request["prepared_cases"])

    def wanted(number: int) -> Values:
        return PreparedCase.read(survey.folder, number).floats

    def pairs() -> Iterator[tuple[Values, Values]]:
        nonlocal count
        for number in numbers:
            case = survey.reference.prepared_case(number) if not count or time.monotonic() < ends_at else None
            if not (case and (outcome := artifact.judge(case))):
                return
            if failure := outcome[1]:
                raise ModelError(failure["code"], f"After quantising, {failure['description']}.")
            found, floats, count = kept_outputs(case), wanted(number), count + 1
            yield {name: leading_part(found[name], floats[name]) for name in found}, {n: floats[n] for n in found}

    outputs = agreements(pairs(), usual_sizes(map(wanted, numbers)))
    return {"inputs": count, "outputs": outputs}
