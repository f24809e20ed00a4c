"""Try a `Resize` of a free size on many sizes. At a few of them a coordinate ties, or the output's size is whole."""

import itertools
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import TensorProto, helper

from ep_context import attributes
from ep_context.compile.backends.interface import Values
from ep_context.compile.inputs.capture import shape_name
from ep_context.compile.inputs.samples import Feed
from ep_context.compile.messages import CheckRequest
from ep_context.compile.verify.node_trials import NodeTrial, digest_of
from ep_context.compile.verify.trials import sweep_runs
from ep_context.compile.verify.units import Unit, Units
from ep_context.signature import is_static

_LARGEST_SIZE, _SMALL_SIZE = 1024, 64
_Step = tuple[int, float]
"""A size before the node, and then the size after it or the scale, whichever the node is given."""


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
