"""Run a float model on calibration inputs, and find the range that each value is to be quantised over."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from ep_context import attributes, tensors
from ep_context.compile.inputs.calibration import Example
from ep_context.compile.inputs.capture import open_on_cpu
from ep_context.compile.inputs.stated_values import StatedInputs
from ep_context.compile.quantise.layout import MASKED, NORMS, Layout

_MASK_DEPTH = 24
"""How far below the lowest score a masked one lies. Its share of a softmax is then under one step of 16 bits."""
_REDUCTIONS = ("ReduceMin", "ReduceMax", "ReduceL1")


class Range(NamedTuple):
    low: float
    high: float
    usual: float
    """The mean magnitude."""
    elements: float
    """How many numbers the value has, in the mean."""


class Ranges:
    def __init__(self, layout: Layout, folder: Path, examples: Sequence[Example]) -> None:
        """Observe the layout's model. The outputs are a few numbers for each value, so no activation is kept."""
        self._layout = layout
        names = list(dict.fromkeys(name for index in layout.operands for name in layout.activations(index)))
        run = open_on_cpu(_Observer(layout).model_for(names), folder)
        lows, highs, sums, counts = (np.zeros(len(names)) for _ in range(4))
        means: dict[int, list[NDArray[Any]]] = {index: [] for index in layout.layers if _has_mean(layout, index)}
        for example in examples if names else ():
            seen = run(example.read())
            low, high, total, count = (
                np.array([seen[f"{name}/epcache.{kind}"] for name in names], float) for kind in (*_REDUCTIONS, "Size")
            )
            lows, highs, sums, counts = np.minimum(lows, low), np.maximum(highs, high), sums + total, counts + count
            for index, each in means.items():
                each[:] = [seen[f"epcache.mean/{index}"] / len(examples) + sum(each)]
        rows = zip(lows, highs, sums / np.maximum(counts, 1), counts / len(examples), strict=True)
        self.of_values = {name: Range(*map(float, row)) for name, row in zip(names, rows, strict=True)}
        self.channel_means = {index: each[0] for index, each in means.items() if each and np.isfinite(each[0]).all()}
        """For a layer, the mean of each channel of its input."""
        for name, stated in StatedInputs.read(folder).ranges.items():
            if seen_range := self.of_values.get(name):
                self.of_values[name] = seen_range._replace(low=min(stated[0], 0), high=max(stated[1], 0))
        self.mask_value = self._make_room_for_masks()

    def is_bounded(self, name: str) -> bool:
        """Return whether a value was finite on every input."""
        return all(map(math.isfinite, self.of_values[name]))

    def _make_room_for_masks(self) -> float:
        """Have each masked score end at the bottom of its range, a little below all others. Returns what a mask adds.

        Over a range that held the mask's own constant, every other score would be 0.
        """
        layout = self._layout
        masked = {name: self.of_values[name] for name in self.of_values if name in layout.masked}
        widths = [each.high - each.low for name, each in masked.items() if self.is_bounded(name)]
        mask_value = -float(math.ceil(2 * max(widths, default=0) + _MASK_DEPTH))
        for name, each in masked.items():
            self.of_values[name] = each._replace(low=each.low + (-_MASK_DEPTH if name in layout.data else mask_value))
        return mask_value


def tame_masks(layout: Layout, mask_value: float) -> None:
    """Replace the masks' constants in the layout's model, since float16 holds neither them nor their sums."""
    constants = [tensor for name, tensor in layout.cutter.weights.items() if name in layout.masked]
    fills = (node for node in layout.cutter.nodes if node.op_type == "ConstantOfShape")
    constants += [each.t for node in fills if node.output[0] in layout.masked for each in node.attribute]
    for tensor in (each for each in constants if not tensors.is_external(each)):
        tensor.CopyFrom(numpy_helper.from_array(np.maximum(numpy_helper.to_array(tensor), mask_value), tensor.name))


def _has_mean(layout: Layout, index: int) -> bool:
    return layout.cutter.nodes[index].op_type not in (*NORMS, "ConvTranspose", "Gather")


class _Observer:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._graph = onnx.GraphProto(name="observer", initializer=layout.cutter.model.graph.initializer)

    def model_for(self, names: Sequence[str]) -> onnx.ModelProto:
        layout, graph, watched = self._layout, self._graph, set(names)
        source = layout.cutter.model
        graph.input.extend(source.graph.input)
        for name in (value.name for value in source.graph.input if value.name in watched):
            self._watch(name)
        for index, node in enumerate(layout.cutter.nodes):  # each right after its value, which is freed as before
            if index in layout.layers and _has_mean(layout, index):
                self._watch_channels(index, node)
            graph.node.append(node)
            for name in (each for each in node.output if each in watched):
                self._watch(name)
        return onnx.ModelProto(ir_version=source.ir_version, opset_import=source.opset_import, graph=graph)

    def _watch(self, name: str) -> None:
        value = name
        if name in self._layout.masked:
            is_masked = self._add("Less", name, self._constant(MASKED, np.float32))
            value = self._add("Where", is_masked, self._constant(0, np.float32), name)
        for operator in (*_REDUCTIONS, "Size"):
            how: dict[str, Any] = {"keepdims": 0} if operator in _REDUCTIONS else {}
            self._graph.node.append(helper.make_node(operator, [value], [f"{name}/epcache.{operator}"], **how))
            self._graph.output.add(name=f"{name}/epcache.{operator}")

    def _watch_channels(self, index: int, node: onnx.NodeProto) -> None:
        layer, value = self._layout.layers[index], node.input[0]
        dims = self._layout.cutter.weights[layer.weight].dims
        if node.op_type == "Conv":
            axes = [0, *range(2, len(dims))]
        else:
            width = dims[1] if attributes.integer(node, "transB", 0) else dims[0]
            value, axes = self._add("Reshape", value, self._constant([-1, width], np.int64)), [0]
        self._add("ReduceMean", value, self._constant(axes, np.int64), keepdims=0)
        self._graph.node[-1].output[0] = f"epcache.mean/{index}"
        self._graph.output.add(name=f"epcache.mean/{index}")

    def _add(self, operator: str, *inputs: str, **how: Any) -> str:
        name = f"epcache.observer/{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(operator, inputs, [name], **how))
        return name

    def _constant(self, values: object, dtype: type) -> str:
        name = f"epcache.observer/constant {len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.array(values, dtype), name))
        return name
