"""The scale step: tell whether a request's samples are out of all scale for the target's number format.

Any artifact in that format fails on such samples, so their failure says little against it.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ep_context.compile.inputs.roles import DATA
from ep_context.compile.messages import CheckRequest, Misfit, Precision
from ep_context.compile.verify.reference import Case
from ep_context.compile.verify.survey import Survey, peak_of

_USUAL_PEAK = 4
"""Of data of about unit size."""
_FAR = 8
"""Data is far out of scale if its peak is so many times the usual one."""


class _Format(NamedTuple):
    name: str
    smallest: float
    """The smallest magnitude that has its full precision."""
    largest: float


_SINGLE = np.finfo(np.float32)
_FORMATS: dict[Precision, _Format] = {
    "f32": _Format("float32", float(_SINGLE.smallest_normal), float(_SINGLE.max)),
    "bf16": _Format("bfloat16", float(_SINGLE.smallest_normal), float(_SINGLE.max)),
    "f16": _Format("float16", 2.0**-14, 65_504),
}


def run(request: CheckRequest) -> Misfit | None:
    """Return how the first set of samples is out of scale, if it is."""
    survey, number_format = Survey(request), _FORMATS[request["recipe"]["precision"]]
    cases = (case for case in survey.reference.cases(generated=False, samples=True) if case.samples == 0)
    found = [misfit for case in cases if (misfit := _misfit(survey, case, number_format))]
    return min(found, key=lambda misfit: misfit["is_representable"], default=None)


def _misfit(survey: Survey, case: Case, number_format: _Format) -> Misfit | None:
    roles, hints = survey.reference.generator.roles.of_inputs, survey.reference.hints
    # A stated range is a promise that the artifact must keep, and a mask is meant to saturate.
    data = {
        name: array
        for name, array in case.read()[0].items()
        if _has_numbers(array) and roles[name].name in (DATA, "cache", "boxes", "positive") and not hints[name].stated
    }
    peaks = {name: _finite_peak(array) for name, array in data.items()}
    floats = {name: peak for name, peak in peaks.items() if data[name].dtype.kind == "f"}

    def misfit(name: str, what: str, *, is_representable: bool) -> Misfit:
        return {"description": f"in {case.label}, input {name!r} {what}", "is_representable": is_representable}

    for name, peak in floats.items():
        # A scalar that is tiny is an epsilon, rather than data of the wrong scale.
        if peak > number_format.largest or (data[name].size > 1 and 0 < peak < number_format.smallest):
            what = f"reaches {peak:.3g}, which is beyond the range of {number_format.name}"
            return misfit(name, what, is_representable=False)
    for name in floats:
        if not np.isfinite(data[name]).all():
            return misfit(name, "has values that are not finite", is_representable=True)
    numbers = (name for name in peaks if name in floats or hints[name].becomes_float)
    large = [name for name in numbers if peaks[name] > _FAR * _USUAL_PEAK * hints[name].scale]
    if large and (inner := _inner_peak(survey, case)) > number_format.largest:
        name = max(large, key=peaks.__getitem__)
        what = f"reaches {peaks[name]:.3g}, so the model's values reach {inner:.3g} and overflow {number_format.name}"
        return misfit(name, what, is_representable=True)
    # The squares of these are lost.
    for name, peak in floats.items():
        if data[name].size > 1 and 0 < peak < math.sqrt(number_format.smallest):
            what = f"reaches only {peak:.3g}, so the model's values may underflow {number_format.name}"
            return misfit(name, what, is_representable=True)
    return None


def _finite_peak(array: NDArray[Any]) -> float:
    values = array[np.isfinite(array)]
    return max(float(values.max(initial=0)), -float(values.min(initial=0)))


def _inner_peak(survey: Survey, case: Case) -> float:
    return max(map(peak_of, survey.observed(case).values()), default=0)


def _has_numbers(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind in "iuf"
