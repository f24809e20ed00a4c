"""Learn, by running part of the model, the rank of values that an operator without shape inference makes."""

from collections.abc import Sequence
from pathlib import Path

import onnx
from onnx import helper

from ep_context.compile.graph.cutting import Cutter
from ep_context.compile.inputs.capture import run_on_generated_inputs
from ep_context.signature import is_static, shape_of, value_types

_CLASSICAL = "ai.onnx.ml"
_LENIENT = ("STFT",)
"""ONNX Runtime takes a signal of two axes, for which ONNX infers nothing."""


def observe_ranks(model: onnx.ModelProto, folder: Path) -> bool:
    """Give such values a shape, so that the nodes after them can be compiled. Returns whether any got one.

    The user's samples play no part: they are not in the key, so they must not change the result.
    """
    observer = _Observer(model, folder)
    makers = sorted({observer.cutter.maker[name] for name in observer.unranked})
    if not makers or observer.observe(observer.cutter.with_ancestors(makers)):
        return bool(makers)
    # Some node rejects generated inputs. What follows a value that stays unranked is left on the CPU.
    failed: set[int] = set()
    for maker in makers:
        if not observer.observe([maker]):
            needed = observer.cutter.with_ancestors([maker])
            if not (failed.isdisjoint(needed) and observer.observe(needed)):
                failed.add(maker)
    return len(failed) < len(makers)


class _Observer:
    def __init__(self, model: onnx.ModelProto, folder: Path) -> None:
        self.cutter = Cutter(model)
        self._folder = folder
        self._types = value_types(model.graph)
        inner = {value.name for value in model.graph.value_info if value.type.HasField("tensor_type")}
        self.unranked = {
            name: node
            for node in model.graph.node
            for name in node.output
            if (node.domain or node.op_type in _LENIENT) and name in inner and shape_of(self._types[name]) is None
        }

    def observe(self, nodes: Sequence[int]) -> bool:
        """Run `nodes` on generated inputs, and record the ranks of what they make. Returns whether they ran."""
        types = self._types
        names = [name for index in nodes for name in self.cutter.nodes[index].output if name in self.unranked]
        probe = self.cutter.submodel(nodes, types)
        probe.graph.ClearField("output")
        probe.graph.output.extend(helper.make_value_info(name, types[name]) for name in names)
        runs = run_on_generated_inputs(probe, self._folder)
        for name in names:
            seen = [run[name] for run in runs]
            if len({array.ndim for array in seen}) == 1:
                # The classical operators' sizes follow from their inputs' sizes; another's may follow from data.
                node = self.unranked[name]
                fixed = node.domain == _CLASSICAL and all(n in types and is_static(types[n]) for n in node.input)
                shape = [size if fixed else None for size in seen[0].shape]
                types[name].CopyFrom(helper.make_tensor_type_proto(types[name].tensor_type.elem_type, shape))
        return bool(runs)
