"""Find where two sound runs of a model may part: at a choice among floats, such as a TopK's, or at a random draw.

Rounding may tip a near tie either way. A proof holds both equal, to compare what comes after them.
"""

import functools
from collections.abc import Iterable, Mapping

import onnx
from onnx import TensorProto, helper

from ep_context.compile.graph.constants import Constants, is_plain_number
from ep_context.compile.graph.cutter import Cutter
from ep_context.compile.graph.names import rename_inputs
from ep_context.compile.graph.operators import (
    RANDOM_OPERATORS,
    chosen_outputs,
    draws_random_numbers,
    is_step,
    random_values,
)
from ep_context.compile.graph.shapes import FLOATS, element_of
from ep_context.signature import true_inputs
from ep_context.walk import subgraphs

_WHOLE_NUMBERS = {element for element in TensorProto.DataType.values() if is_plain_number(element)} - {*FLOATS}


def held_name(value: str) -> str:
    """Return the input through which an opened model is given the source's choice or draw."""
    return f"{value}/epcache.held"


class Choices:
    def __init__(self, cutter: Cutter, types: Mapping[str, onnx.TypeProto], constants: Constants) -> None:
        self._cutter = cutter
        self._types = types
        draws = (node.output[0] for node in cutter.nodes if node.op_type in RANDOM_OPERATORS)
        self.drawn = [name for name in draws if self._can_be_passed(name)]
        """The random values that can be held. Those of a subgraph or of a Dropout cannot."""
        self.random = random_values(cutter.model.graph, self.drawn)
        """The values that still differ from run to run."""
        self.noisy = random_values(cutter.model.graph) - self.random - {*self.drawn}
        """The values that can be compared only with the draws held."""
        self.continuous = {value.name for value in true_inputs(cutter.model.graph) if not self._is_whole(value.name)}
        """The values that come from float inputs or learned weights. The others are counted, and so can be exact."""
        self.chosen: dict[str, int] = {}
        """Each choice, with the index of the node that makes it."""
        self.past: set[str] = set()
        """The choices, and all that depends on one."""
        for index, (node, reads) in enumerate(zip(cutter.nodes, cutter.reads, strict=True)):
            if not self.past.isdisjoint(reads):
                self.past.update(node.output)
            if node.op_type in ("Shape", "Size"):
                continue
            moved = [name for name in reads if name in self.continuous]
            if chosen := self._choices_of(index, moved):
                self.chosen |= dict.fromkeys(chosen, index)
                self.past.update(chosen)
            is_learned = any(map(constants.is_matrix, reads)) and not all(map(self._is_whole, node.output))
            if moved or is_learned or any(subgraphs(node)) or draws_random_numbers(node):
                self.continuous.update(name for name in node.output if name not in chosen)

    def inputs_of(self, index: int) -> list[str]:
        """Return the values that go into a choice."""
        return self._cutter.boundary([index])[0]

    def opened(self, model: onnx.ModelProto, shown: Iterable[str]) -> onnx.ModelProto:
        """Change `model` so that it returns `shown` too, and goes on from choices and draws that it is given."""
        graph, held = model.graph, {name: held_name(name) for name in self.held}
        for node in graph.node if held else ():
            rename_inputs(node, held)
        graph.input.extend(helper.make_value_info(new, self._types[name]) for name, new in held.items())
        added = dict.fromkeys(name for name in shown if name not in self._cutter.graph_outputs)
        graph.output.extend(helper.make_value_info(name, self._types[name]) for name in added)
        return model

    @functools.cached_property
    def held(self) -> list[str]:
        """The choices and draws that later nodes read."""
        return [name for name in (*self.chosen, *self.drawn) if self._cutter.readers.get(name)]

    def _choices_of(self, index: int, moved: list[str]) -> list[str]:
        node = self._cutter.nodes[index]
        chosen = [name for name in chosen_outputs(node) if name] if moved else []
        if not chosen or index in self._cutter.constant or not self.random.isdisjoint(chosen):
            return []
        is_exact = is_step(node) and all(map(self._is_whole, moved))
        can_be_passed = all(map(self._can_be_passed, (*chosen, *self.inputs_of(index))))
        return chosen if can_be_passed and not is_exact else []

    def _is_whole(self, name: str) -> bool:
        return element_of(name, self._types) in _WHOLE_NUMBERS

    def _can_be_passed(self, name: str) -> bool:
        return is_plain_number(element_of(name, self._types))
