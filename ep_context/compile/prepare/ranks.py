"""Learn, by running part of the model, the rank of values that an operator without shape inference makes."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
from onnx import TensorProto, helper

from ep_context.compile.cutting import Cutter
from ep_context.compile.runtime import RUNTIME_ERRORS, cpu_session
from ep_context.compile.verify.samples import generate_inputs
from ep_context.signature import is_static, shape_of, value_types

_CLASSICAL = "ai.onnx.ml"


def observe_ranks(model: onnx.ModelProto, folder: Path) -> bool:
    """Give such values a shape, so that the nodes after them can be compiled. Returns whether any got one.

    The user's samples play no part: they are not in the key, so they must not change the result.
    """
    observer = _Observer(model, folder)
    makers = sorted({observer.cutter.maker[name] for name in observer.unranked})
    if not makers or observer.observe(observer.with_ancestors(makers)):
        return bool(makers)
    # Some node rejects generated inputs. What follows a value that stays unranked is left on the CPU.
    failed: set[int] = set()
    for maker in makers:
        if not observer.observe([maker]):
            needed = observer.with_ancestors([maker])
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
            if node.domain and name in inner and shape_of(self._types[name]) is None
        }

    def with_ancestors(self, nodes: Collection[int]) -> list[int]:
        found = set(nodes)
        for index in range(max(nodes), -1, -1):
            if index in found:
                found.update(self.cutter.maker[n] for n in self.cutter.reads[index] if n in self.cutter.maker)
        return sorted(found)

    def observe(self, nodes: Sequence[int]) -> bool:
        """Run `nodes` on generated inputs, and record the ranks of what they make. Returns whether they ran."""
        types = self._types
        names = [name for index in nodes for name in self.cutter.nodes[index].output if name in self.unranked]
        probe = self.cutter.submodel(nodes, types)
        probe.graph.ClearField("output")
        probe.graph.output.extend(helper.make_value_info(name, types[name]) for name in names)
        runs = self._run(probe)
        for name, *seen in zip(names, *runs, strict=True):
            if len({array.ndim for array in seen}) == 1:
                # The classical operators' sizes follow from their inputs' sizes; another's may follow from data.
                node = self.unranked[name]
                fixed = node.domain == _CLASSICAL and all(n in types and is_static(types[n]) for n in node.input)
                shape = [size if fixed else None for size in seen[0].shape]
                types[name].CopyFrom(helper.make_tensor_type_proto(types[name].tensor_type.elem_type, shape))
        return bool(runs)

    def _run(self, probe: onnx.ModelProto) -> list[list[Any]]:
        runs = []
        if feeds := _generate_feeds(probe.graph.input):
            path = self._folder / "ranks.onnx"
            path.write_bytes(probe.SerializeToString())
            with contextlib.suppress(*RUNTIME_ERRORS):
                session = cpu_session(path)
                for feed in feeds:
                    with contextlib.suppress(*RUNTIME_ERRORS):
                        runs.append(session.run(None, feed))
        return runs


def _generate_feeds(inputs: Sequence[onnx.ValueInfoProto]) -> list[Mapping[str, Any]]:
    """Sequences and maps too, which are good enough for a rank but not for a proof."""
    elements = [helper.make_value_info(value.name, _element_type(value.type)) for value in inputs]
    return [
        {value.name: _contain(feed[value.name], value.type) for value in inputs} for feed in generate_inputs(elements)
    ]


def _element_type(container: onnx.TypeProto) -> onnx.TypeProto:
    if container.HasField("map_type"):
        return helper.make_tensor_type_proto(container.map_type.value_type.tensor_type.elem_type, [])
    if container.HasField("optional_type"):
        return _element_type(container.optional_type.elem_type)
    return _element_type(container.sequence_type.elem_type) if container.HasField("sequence_type") else container


def _contain(element: Any, container: onnx.TypeProto) -> Any:
    if container.HasField("map_type"):
        return {"1" if container.map_type.key_type == TensorProto.STRING else 1: element.item()}
    if container.HasField("optional_type"):
        return _contain(element, container.optional_type.elem_type)
    if container.HasField("sequence_type"):
        return [_contain(element, container.sequence_type.elem_type)] * 2
    return element
