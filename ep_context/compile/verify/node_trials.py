"""What a trial of a node consists of. Its digest covers all of that, so a remembered pass stands for no other trial."""

import hashlib
import json
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from ep_context.compile.backends.interface import Values
from ep_context.compile.graph.operators import FUNCTIONS
from ep_context.compile.graph.shapes import FLOATS
from ep_context.compile.inputs.hints import Interval
from ep_context.compile.inputs.samples import Feed
from ep_context.compile.verify.bounds import INF, union
from ep_context.compile.verify.hard_inputs import USUAL, Reach
from ep_context.compile.verify.trial_feeds import feeds_for, settings_for, size_of
from ep_context.compile.verify.units import Unit, Units

_MARGIN = 4
"""Real inputs may take a value this many times as far as any generated one did."""
_FAR_BELOW = -256
"""What is only known not to be positive, as a softmax's exponent, gets this far."""
_LARGEST, _LEAST = 2.0**15, 2.0**-14
_ORDINARY_LEAST = 2.0**-5


class NodeTrial(NamedTuple):
    digest: str
    repaired: Sequence[int]
    """The nodes that a failure is a fault of."""
    work: int
    """About how many values a run reads."""
    make: Callable[[], tuple[onnx.ModelProto, list[Feed]]]
    is_sweep: bool = False
    """It goes through many sizes or indices, and whole numbers have to come out exactly."""


def digest_of(*parts: Any) -> str:
    """Return a digest of JSON values that may hold arrays."""

    def as_text(array: Any) -> str:
        array = np.asarray(array)
        return f"{array.dtype}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"

    return hashlib.sha256(json.dumps(parts, default=as_text).encode()).hexdigest()[:32]


def group_key(units: Units, unit: Unit, captures: list[Values]) -> str:
    """Return what is equal for nodes that differ only in their weights and in the values that they get."""
    return digest_of(units.kind(unit), [list(each.values()) for each in settings_for(units, unit, captures)])


def trial_of(units: Units, group: list[Unit], captures: list[Values]) -> NodeTrial | None:
    """Return the trial of one node of the group, on all that any of them can get. Names and order play no part."""
    unit = min(group, key=units.weights_glimpse)
    settings = settings_for(units, unit, captures)
    if not settings:
        return None
    reaches = [_reach(units, unit, names) for names in zip(*(each.inputs for each in group), strict=True)]

    def make() -> tuple[onnx.ModelProto, list[Feed]]:
        feeds = feeds_for(units, unit, settings, dict(zip(unit.inputs, reaches, strict=True)))
        return units.model_of(unit, feeds[0]), feeds

    digest = digest_of(
        group_key(units, unit, captures), units.weights_digest(unit), reaches, units.survey.request["prover"]
    )
    return NodeTrial(digest, [unit.index], size_of(unit, settings) + units.weight_bytes(unit), make)


def _reach(units: Units, unit: Unit, names: Sequence[str]) -> Reach:
    survey = units.survey
    low, high = union([survey.bounds[name] for name in names])
    bounds = (float(low), float(high)) if units.element(names[0]) in FLOATS else (int(low), int(high))
    if units.cutter.nodes[unit.index].op_type not in FUNCTIONS or units.element(names[0]) not in FLOATS:
        return Reach(bounds)
    seen = [survey.seen[name] for name in names if name in survey.seen]
    seen += [
        (_FAR_BELOW / _MARGIN, 0) for name in names if survey.bounds[name][0] == -INF and survey.bounds[name][1] <= 0
    ]
    # A stated range is as real as a run.
    seen += [hint.stated for name in names if (hint := survey.reference.hints.get(name)) and hint.stated]
    return Reach(bounds, _widened(union(seen), bounds) if seen else None)


def _widened(seen: Interval, bounds: Interval) -> Interval | None:
    """Return what was seen with a margin, in powers of two; None if the usual hard values cover that."""

    def outward(size: float) -> float:
        return 2.0 ** math.ceil(math.log2(min(size * _MARGIN, _LARGEST))) if size > 0 else 0

    if seen[0] > seen[1]:
        return None
    low = -outward(-seen[0]) if seen[0] <= 0 else max(2.0 ** math.floor(math.log2(min(seen[0], 1) / _MARGIN)), _LEAST)
    low, high = max(low, bounds[0]), min(outward(seen[1]), bounds[1])
    is_usual = max(-low, high) <= _MARGIN * USUAL and not 0 < low < _ORDINARY_LEAST
    return None if is_usual or low >= high else (float(low), float(high))
