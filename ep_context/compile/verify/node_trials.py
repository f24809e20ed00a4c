"""What a trial of a node consists of: shapes and arguments from the model's runs, and hard data.

Its digest covers all of that, so a remembered pass stands for no other trial.
"""

import hashlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from ep_context import attributes
from ep_context.compile.backends.interface import Values
from ep_context.compile.graph.operators import FUNCTIONS, is_quantised
from ep_context.compile.graph.shapes import FLOATS
from ep_context.compile.inputs.capture import shape_name
from ep_context.compile.inputs.dimensions import least_sizes
from ep_context.compile.inputs.hints import Interval
from ep_context.compile.inputs.samples import Feed
from ep_context.compile.verify.bounds import INF, union
from ep_context.compile.verify.hard_inputs import STYLES, USUAL, Reach, attention_mask, far_values, hard_values
from ep_context.compile.verify.units import Unit, Units
from ep_context.signature import shape_of
from ep_context.walk import nested_nodes

_MARGIN = 4
"""Real inputs may take a value this many times as far as any generated one did."""
_FAR_BELOW = -256
"""What is only known not to be positive, as a softmax's exponent, gets this far."""
_LARGEST, _LEAST = 2.0**15, 2.0**-14
_ORDINARY_LEAST = 2.0**-5
# By the number of values that go into a node. Few values need many runs to meet each combination.
_RUNS = ((1 << 8, 12), (1 << 14, 6), (1 << 18, 3), (math.inf, 1))
_EMULATED_VALUES = 1 << 11
"""From here on, an emulator gets floats in a single run that has every style."""
_ANY_SIZE = 5
_MAX_STRIDE = 8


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
    if seen and 0 < low < _LEAST and units.cutter.nodes[unit.index].op_type == "Div":
        # A norm's divisor is as small as its epsilon only where the dividend is zero, which a trial's is not.
        bounds = (max(low, min(union(seen)[0] / _MARGIN, _LEAST)), bounds[1])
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


def settings_for(units: Units, unit: Unit, captures: list[Values]) -> list[Values]:
    """Return the distinct captures for a unit. Where only shapes are captured, add those that no run happened on."""
    wanted = [*map(shape_name, unit.inputs), *(name for name, origin in unit.inputs.items() if origin == "captured")]
    found = [{name: each[name] for name in wanted} for each in captures] if units.needs_capture(unit) else []
    declared = {shape_name(name): shape_of(units.types[name]) for name in unit.inputs}
    if len(wanted) == len(declared) and None not in declared.values():
        least = max([_ANY_SIZE, *least_sizes(units.cutter.nodes[unit.index])])

        def resized(added: int) -> Values:
            """Free sizes of 1 stay, as they may be broadcast. Empty ones, as after a threshold, are filled."""
            return {
                name: [
                    size if isinstance(size, int) else 1 if seen == 1 else (seen or least) + added
                    for size, seen in zip(shape or [], found[0][name] if found else [0] * len(shape or []), strict=True)
                ]
                for name, shape in declared.items()
            }

        # Where a window ends depends on the size's remainder by the stride.
        strides = (attributes.find(node, "strides") for node in nested_nodes([units.cutter.nodes[unit.index]]))
        longest = max((stride for each in strides if each for stride in each.ints), default=1)
        found = [*found, *map(resized, range(min(longest, _MAX_STRIDE)))]
    return list({tuple(np.asarray(each[name]).tobytes() for name in wanted): each for each in found}.values())


def size_of(unit: Unit, settings: list[Values]) -> int:
    """Return the most values that go into the unit in one run."""
    return max(sum(math.prod(map(int, each[shape_name(name)])) for name in unit.inputs) for each in settings)


def feeds_for(units: Units, unit: Unit, settings: list[Values], reaches: Mapping[str, Reach]) -> list[Feed]:
    """Return sets of inputs that have each setting, in each state of a flag, among them."""
    node, random = units.cutter.nodes[unit.index], np.random.default_rng(0)
    states = (False, True) if "flag" in unit.inputs.values() else (False,)
    turns = [(setting, state) for setting in settings for state in states]
    runs = next(runs for limit, runs in _RUNS if size_of(unit, settings) <= limit)
    are_floats = all(origin == "invented" and units.element(name) in FLOATS for name, origin in unit.inputs.items())
    is_mixed = (
        are_floats and units.survey.request["prover"] == "emulator" and size_of(unit, settings) > _EMULATED_VALUES
    )
    feeds = []
    for number in range(max(1 if is_mixed else runs, len(turns))):
        (setting, state), feed = turns[number % len(turns)], dict[str, Any]()
        # Each turn meets each style, also where their numbers have a common factor.
        style = (number % len(turns) + number // len(turns)) % STYLES
        for name, origin in unit.inputs.items():
            dtype, shape = helper.tensor_dtype_to_np_dtype(units.element(name)), list(setting[shape_name(name)])
            if is_mixed:
                styles = [hard_values(random, dtype, shape, each, node, reaches[name].bounds) for each in range(STYLES)]
                feed[name] = np.choose(np.arange(styles[0].size).reshape(shape) * STYLES // styles[0].size, styles)
            elif origin == "invented":
                feed[name] = hard_values(random, dtype, shape, style, node, reaches[name].bounds)
            elif origin == "mask":
                feed[name] = attention_mask(random, dtype, shape, style)
            else:
                feed[name] = np.full(shape, state, dtype) if origin == "flag" else setting[name]
        feeds.append(feed)
    for name, (_, far) in reaches.items():
        if far and unit.inputs[name] == "invented":
            like = feeds[0][name]
            feeds += [feeds[0] | {name: values.astype(like.dtype)} for values in far_values(random, like.shape, far)]
    # At 0, a threshold ties exactly with all that does not overlap or score.
    uses = ((name, units.roles.at(node, position)) for position, name in enumerate(node.input))
    if thresholds := [name for name, use in uses if name in unit.inputs and use.formal.endswith("_threshold")]:
        feeds += [feed | {name: np.zeros_like(feed[name]) for name in thresholds} for feed in feeds]
    if is_quantised(node):  # silence has no range to take a scale from
        silent = [name for name, origin in unit.inputs.items() if origin == "invented"]
        feeds.append(feeds[0] | {name: np.zeros_like(feeds[0][name]) for name in silent})
    return feeds
