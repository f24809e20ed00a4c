"""Trials that go through many sizes or indices, since a fault shows at only a few of them.

In arithmetic on sizes, positions and indices, each node may be right to its last bit but one, and still the count that
comes out is off by one, or the angle by a turn. So connected nodes are tried together. In a `Resize`, a coordinate ties
at a few sizes, or the output's size is whole.
"""

import itertools
import math
from collections.abc import Collection, Iterator

import numpy as np
import onnx
from onnx import TensorProto, helper

from ep_context import attributes
from ep_context.compile.backends.interface import Values
from ep_context.compile.graph.constants import is_plain_number
from ep_context.compile.graph.names import node_id
from ep_context.compile.graph.operators import MOVING, PERIODIC, is_step, moved_inputs
from ep_context.compile.graph.shapes import FLOATS
from ep_context.compile.inputs.capture import shape_name
from ep_context.compile.inputs.roles import DATA
from ep_context.compile.inputs.samples import Feed
from ep_context.compile.inputs.values import Array
from ep_context.compile.messages import CheckRequest
from ep_context.compile.verify.node_trials import NodeTrial, digest_of
from ep_context.compile.verify.survey import LAST_POSITION
from ep_context.compile.verify.trials import sweep_runs
from ep_context.compile.verify.units import Unit, Units
from ep_context.signature import is_static

_LARGEST_COUNT = 2048
_LARGEST_SWEPT = 1 << 20
_MULTIPLES = 24
_SWEPT_VALUES, _LEAST_RUNS = 1 << 21, 3
_LARGEST_SIZE, _SMALL_SIZE = 1024, 64
_Step = tuple[int, float]
"""A size before the node, and then the size after it or the scale, whichever the node is given."""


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
        first = int(max(low, -_LARGEST_COUNT if least < 0 else least))
        return first, int(min(high, max(first - 1, 0) + _LARGEST_COUNT)), varies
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


def is_resize_of_free_size(units: Units, unit: Unit) -> bool:
    """Return whether the unit is a plain `Resize` to the nearest value, whose sizes the graph leaves open."""
    node = units.cutter.nodes[unit.index]
    if node.op_type != "Resize" or attributes.text(node, "mode") not in ("", "nearest"):
        return False
    crops = attributes.text(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    keeps_ratio = attributes.text(node, "keep_aspect_ratio_policy") not in ("", "stretch")
    is_free = not all(name in units.types and is_static(units.types[name]) for name in (node.input[0], node.output[0]))
    return is_free and len(unit.nodes) == 1 and node.input[0] in unit.inputs and not (crops or keeps_ratio)


def resize_trial(units: Units, unit: Unit, captures: list[Values], request: CheckRequest) -> NodeTrial | None:
    """Return a trial of the node's mode on a single row, since the size of the other axes would only cost time."""
    node = units.cutter.nodes[unit.index]
    position = max(position for position, name in enumerate(node.input) if name)
    by_sizes = units.element(node.input[position]) == TensorProto.INT64
    shapes = [[each[shape_name(name)].tolist() for each in captures] for name in (node.input[0], node.output[0])]
    scales = units.survey.constants.values(node.input[position]).tolist()
    rank, listed = len(shapes[0][0]) if captures else 0, attributes.find(node, "axes")
    axes = [axis % rank for axis in listed.ints] if listed and rank else range(rank)
    steps = set[_Step]()
    for place, axis in enumerate(axes):
        seen = {(before[axis], after[axis]) for before, after in zip(*shapes, strict=True)}
        if scales and not by_sizes:
            steps.update(
                (size, scales[place])
                for size in range(1, _LARGEST_SIZE)
                if size * scales[place] >= 1 and scales[place] != 1
            )
        else:
            steps.update((before, after if by_sizes else after / before) for before, after in _pairs_like(seen))
    if not steps:
        return None
    ordered = sorted(steps)
    chosen = [ordered[place] for place in np.random.default_rng(0).permutation(len(steps))[: sweep_runs(request)]]
    how = sorted((each for each in node.attribute if each.name != "axes"), key=lambda each: each.name)

    def make() -> tuple[onnx.ModelProto, list[Feed]]:
        dtype = np.int64 if by_sizes else np.float32
        row = helper.make_node("Resize", ["row", *[""] * (position - 1), "size"], ["resized"])
        row.attribute.extend(how)
        inputs = [
            helper.make_tensor_value_info("row", TensorProto.FLOAT, [1, 1, 1, None]),
            helper.make_tensor_value_info("size", helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), [4]),
        ]
        graph = helper.make_graph(
            [row], "row", inputs, [helper.make_tensor_value_info("resized", TensorProto.FLOAT, [None] * 4)]
        )
        if position - 1 > 0 and opset < 13:  # the optional inputs before it still had to be there
            graph.initializer.append(helper.make_tensor("none", TensorProto.FLOAT, [0], []))
            graph.node[0].input[1:position] = ["none"] * (position - 1)
        feeds = [
            {"row": np.arange(size, dtype=np.float32).reshape(1, 1, 1, -1), "size": np.array([1, 1, 1, after], dtype)}
            for size, after in chosen
        ]
        return helper.make_model(graph, ir_version=model.ir_version, opset_imports=model.opset_import), feeds

    model = units.cutter.model
    opset = next(each.version for each in model.opset_import if not each.domain)
    digest = digest_of([each.SerializeToString().hex() for each in how], opset, position, by_sizes, chosen)
    return NodeTrial(digest, [unit.index], len(chosen) * _LARGEST_SIZE, make, is_sweep=True)


def _pairs_like(seen: set[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Yield sizes before and after the node that keep whatever stayed the same in all the runs that were `seen`."""
    seen = {pair for pair in seen if all(pair)}
    befores, afters, ratios = ({each for each, _ in seen}, {each for _, each in seen}, {b / a for a, b in seen})
    sizes = range(1, _LARGEST_SIZE)
    if len(seen) < 2 or ratios == {1}:
        return
    if len(ratios) == 1:
        before, after = min(seen)
        yield from ((size, size * after // before) for size in sizes if size * after % before == 0)
    elif len(afters) == 1 or len(befores) == 1:
        yield from itertools.product(befores if len(befores) == 1 else sizes, afters if len(afters) == 1 else sizes)
    else:
        yield from itertools.product(range(1, _SMALL_SIZE), repeat=2)
