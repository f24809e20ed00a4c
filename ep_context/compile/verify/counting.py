"""Try arithmetic that a model does in floats on sizes, positions and indices, over all that those can be.

Each node may be right to its last bit but one, and still the count that comes out is off by one, or the angle by a
turn. So connected nodes are tried together.
"""

import math
from collections.abc import Collection

import numpy as np
import onnx

from ep_context.compile.backends.interface import Values
from ep_context.compile.graph.constants import is_plain_number
from ep_context.compile.graph.editing import node_id
from ep_context.compile.graph.operators import MOVING, PERIODIC, is_step, moved_inputs
from ep_context.compile.graph.shapes import FLOATS
from ep_context.compile.inputs.roles import DATA
from ep_context.compile.inputs.samples import Feed
from ep_context.compile.inputs.values import Array
from ep_context.compile.messages import CheckRequest
from ep_context.compile.verify.node_trials import NodeTrial, digest_of
from ep_context.compile.verify.survey import LAST_POSITION
from ep_context.compile.verify.trials import sweep_runs
from ep_context.compile.verify.units import Unit, Units

_LARGEST_SIZE = 2048
_LARGEST_SWEPT = 1 << 20
_MULTIPLES = 24
_SWEPT_VALUES, _LEAST_RUNS = 1 << 21, 3


def counting_units(units: Units, compiled: Collection[str]) -> list[Unit]:
    """Return the groups of such nodes that lead to a step, an angle or an output of the model."""
    cutter, found = units.cutter, []
    left = {index for index, node in enumerate(cutter.nodes) if node_id(node) in compiled and _counts(units, index)}
    for first in sorted(left):
        region = [first] if first in left else []
        left.discard(first)
        for index in region:
            joined = _linked(units, index) & left
            region += joined
            left -= joined
        returning = [index for index in _returning(units, region) if node_id(cutter.nodes[index]) in compiled]
        is_touchy = returning or any(_is_touchy(units, cutter.nodes[index]) for index in region)
        nodes = sorted({*region, *returning})
        inputs = cutter.boundary(nodes)[0]
        if is_touchy and inputs and all(is_plain_number(units.element(name)) for name in inputs):
            found.append(Unit(nodes[-1], nodes, dict.fromkeys(inputs, "captured")))
    return found


def counting_trial(units: Units, unit: Unit, captures: list[Values], request: CheckRequest) -> NodeTrial | None:
    """Return the trial of a group; None if none of its inputs is a whole number that can vary."""
    counted = {name for index in unit.nodes if _counts(units, index) for name in units.cutter.reads[index]}
    sweeps = {
        name: found for name in unit.inputs if captures and name in counted and (found := _sweep(units, name, captures))
    }
    if not sweeps:
        return None
    # What is only returned beside the counted values is zero here, so that the whole output can be exact.
    others = units.survey.choices.continuous
    bases = [
        {name: np.zeros_like(each[name]) if name in others else each[name] for name in unit.inputs} for each in captures
    ]
    size = max(sum(array.size for array in base.values()) for base in bases)
    longest = max(high - low + 1 for low, high, _ in sweeps.values())
    runs = min(sweep_runs(request), max(min(_SWEPT_VALUES, 4 * longest * len(sweeps)) // max(size, 1), _LEAST_RUNS))
    constants = (units.survey.constants.values(name) for name in units.cutter.weights_of(unit.nodes))
    divisors = sorted({abs(float(each[0])) for each in constants if each.size == 1 and math.isfinite(each[0])} - {0})

    def make() -> tuple[onnx.ModelProto, list[Feed]]:
        random = np.random.default_rng(0)
        orders = {name: _in_order(low, high, divisors, random) for name, (low, high, _) in sweeps.items()}
        feeds = list(bases)
        for number in range(runs):
            feed = dict(bases[number % len(bases)])
            for name, (_, _, varies) in sweeps.items():
                places = number * feed[name].size + np.arange(feed[name].size).reshape(feed[name].shape)
                feed[name] = np.where(varies, orders[name].take(places, mode="wrap"), feed[name]).astype(
                    feed[name].dtype
                )
            feeds.append(feed)
        return units.model_of(unit, feeds[0]), feeds

    inputs = [[list(base.values()) for base in bases], [sweeps.get(name) for name in unit.inputs]]
    digest = digest_of(units.kind(unit), units.weights_digest(unit), inputs, runs)
    return NodeTrial(digest, unit.nodes, size * runs, make, is_sweep=True)


def _counts(units: Units, index: int) -> bool:
    """Return whether the node reads or makes floats, all of them counted, and takes no shape from another node."""
    node, survey = units.cutter.nodes[index], units.survey
    values = [*units.cutter.reads[index], *node.output]
    if node.op_type in ("Shape", "Size") or not all(is_plain_number(units.element(name)) for name in values):
        return False
    if not survey.choices.continuous.isdisjoint(values):
        return False
    roles = (
        units.roles.at(node, position).role for position, name in enumerate(node.input) if name not in survey.constants
    )
    return any(units.element(name) in FLOATS for name in values) and all(
        role in (DATA, "range", "flag") for role in roles
    )


def _linked(units: Units, index: int) -> set[int]:
    """Return the nodes that share a float with this one. What a `Range` makes has no fixed size, and so links none."""
    cutter, linked = units.cutter, set[int]()
    for name in (*cutter.reads[index], *cutter.nodes[index].output):
        maker = cutter.maker.get(name)
        if units.element(name) in FLOATS and maker is not None and maker not in cutter.constant:
            linked.update(() if cutter.nodes[maker].op_type == "Range" else (maker, *cutter.readers.get(name, ())))
    return linked


def _is_touchy(units: Units, node: onnx.NodeProto) -> bool:
    reads_float = any(units.element(name) in FLOATS for name in node.input)
    return reads_float and (is_step(node) or node.op_type in (*PERIODIC, "Mod", "Range"))


def _returning(units: Units, region: list[int]) -> list[int]:
    """Return the nodes by which the region's floats reach an output of the model unchanged, its own last ones too."""
    cutter = units.cutter
    reached = [name for name in cutter.boundary(region)[1] if units.element(name) in FLOATS] if region else []
    seen = set(reached)
    for name in reached:
        for node in (cutter.nodes[each] for each in cutter.readers.get(name, ())):
            if node.op_type in MOVING and name in moved_inputs(node):
                reached += [made for made in node.output if made not in seen]
                seen.update(node.output)
    returned, found = seen & cutter.graph_outputs, []
    for index in sorted({cutter.maker[name] for name in seen}, reverse=True):
        if not returned.isdisjoint(cutter.nodes[index].output):
            found.append(index)
            returned.update(seen.intersection(cutter.reads[index]))
    return found


def _sweep(units: Units, name: str, captures: list[Values]) -> tuple[int, int, Array] | None:
    """Return the lowest and the highest number that an input can be, and which of its places take them."""
    seen = [each[name] for each in captures]
    if seen[0].dtype.kind not in "iu" or not any(array.size for array in seen):
        return None
    low, high = units.survey.bounds[name]
    least = min(int(array.min(initial=1)) for array in seen)
    everywhere = np.array(True)
    if name not in units.fed:  # of a shape, only the free sizes vary
        is_alike = all(array.shape == seen[0].shape for array in seen)
        varies = np.ptp(seen, axis=0) > 0 if is_alike and seen[0].size > 1 else everywhere
        first = int(max(low, -_LARGEST_SIZE if least < 0 else least))
        return first, int(min(high, max(first - 1, 0) + _LARGEST_SIZE)), varies
    if high - low < _LARGEST_SWEPT:
        return int(low), int(high), everywhere
    if name in units.integer_data or high < 2**31 - 1:
        first = int(low) if low > 0 else max(min(least, 0), int(low))
        return first, min(first + LAST_POSITION, int(high)), everywhere
    return None


def _in_order(low: int, high: int, divisors: list[float], random: np.random.Generator) -> Array:
    """Return every number of the range: first its ends and those near a whole quotient, then the rest at random."""
    steps = [round(step) for each in divisors for step in (each, 1 / each) if 1.5 < step <= high]
    whole = [number * step - less for number in range(1, _MULTIPLES + 1) for step in steps for less in (0, 1)]
    first = [number for number in (high, high - 1, low, *whole) if low <= number <= high]
    return np.concatenate([first, low + random.permutation(high - low + 1)])
