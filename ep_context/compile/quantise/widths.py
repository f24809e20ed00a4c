"""What can have a width of its own, and the width of each node that follows from those."""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

from ep_context.compile.graph.names import node_label
from ep_context.compile.quantise.layout import NORMS, Layout
from ep_context.compile.quantise.ranges import Range, Ranges

FLOAT = 32
"""As a width: not quantised."""


class Unit(NamedTuple):
    """An activation with its views, or the weights of a layer."""

    kind: Literal["activation", "weights"]
    name: str
    """The activation, or the layer's output."""


Widths = Mapping[Unit, int]


class Units:
    def __init__(self, layout: Layout, ranges: Ranges) -> None:
        self.layout = layout
        self.ranges = ranges
        self.of_value: dict[str, Unit] = {}
        self.range: dict[Unit, Range] = {}
        self.layer: dict[Unit, int] = {}
        self.of_node: dict[int, list[Unit]] = {}
        """For each node that can compute in integers, its activations and then its weights."""
        for index in layout.operands:
            if all(map(ranges.is_bounded, layout.activations(index))):
                self._add(index)

    @property
    def all(self) -> list[Unit]:
        return [*self.range, *self.layer]

    def node_widths(self, widths: Widths) -> dict[int, int]:
        """Return the width of each node that computes in integers. It is that of the widest unit that it touches."""
        found = {index: max(widths[unit] for unit in units) for index, units in self.of_node.items()}
        return {index: width for index, width in found.items() if width != FLOAT}

    def elements(self, unit: Unit) -> float:
        """Return how many numbers a unit has, which is what raising it costs."""
        if unit.kind == "activation":
            return max(self.range[unit].elements, 1)
        return math.prod(self.layout.cutter.weights[self.layout.layers[self.layer[unit]].weight].dims)

    def coarseness(self, unit: Unit) -> float:
        """Return how much wider an activation's range is than its usual number. It only hints at the harm."""
        found = self.range.get(unit)
        return (found.high - found.low) / (found.usual or 1) if found else 0

    def describe(self, unit: Unit) -> tuple[str, str]:
        """Return the name and the operator of the node that makes an activation or has the weights."""
        cutter = self.layout.cutter
        if unit.name not in cutter.maker:
            return unit.name, "input"
        node = cutter.nodes[cutter.maker[unit.name]]
        return node_label(node), node.op_type

    def _add(self, index: int) -> None:
        layout, node = self.layout, self.layout.cutter.nodes[index]
        names = layout.activations(index)
        for name in names:
            if name in node.output and layout.is_view(index):
                unit = self.of_value[name] = self.of_value[node.input[0]]
                if node.op_type in ("Clip", "Relu"):
                    self.range[unit] = self.ranges.of_values[name]
            elif name not in self.of_value:
                unit = self.of_value[name] = Unit("activation", name)
                self.range[unit] = self.ranges.of_values[name]
        self.of_node[index] = [self.of_value[name] for name in names]
        if index in layout.layers and node.op_type not in NORMS:
            self.layer[unit := Unit("weights", node.output[0])] = index
            self.of_node[index].append(unit)
