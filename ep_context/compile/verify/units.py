"""Cut single nodes out of a model, and tell which of them are of one kind."""

import functools
import hashlib
import json
import math
from collections.abc import Collection
from typing import Any, Literal, NamedTuple

import onnx
from onnx import TensorProto, helper

from ep_context import tensors
from ep_context.compile.cutting import Cutter
from ep_context.compile.dataflow import Dataflow
from ep_context.compile.editing import node_id
from ep_context.compile.inputs.roles import DATA, Roles
from ep_context.compile.randomness import draws_random_numbers
from ep_context.compile.shapes import FLOATS, all_types
from ep_context.signature import is_static, shape_of
from ep_context.walk import nested_nodes, subgraphs

Origin = Literal["invented", "flag", "mask", "captured"]
"""Where a trial gets an input: data is invented, and what has to fit the rest of the model is taken from a run."""

_SMALL_CONSTANT = 16
_HUGE_SCALE = 1e4
_BYTES = (TensorProto.INT8, TensorProto.UINT8)


class Unit(NamedTuple):
    """A node. In a quantised model, also the conversions around it, which compilers fuse with it."""

    index: int  # type: ignore[assignment]
    nodes: list[int]
    inputs: dict[str, Origin]


class Units:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.cutter = Cutter(model)
        self.types = all_types(model)
        self._roles = Roles(model)
        flow = Dataflow(model)
        self._fed = set(self._roles.of_inputs)
        for node, reads in zip(self.cutter.nodes, self.cutter.reads, strict=True):
            if node.op_type not in ("Shape", "Size") and not self._fed.isdisjoint(reads):
                self._fed.update(node.output)
        data = (name for name, role in self._roles.of_inputs.items() if not role.is_bounded)
        self._integer_data = flow.downstream(data, lambda name: self.element(name) not in (*FLOATS, TensorProto.BOOL))

    def on_data(self, on_cpu: Collection[str]) -> list[Unit]:
        """Return the compiled nodes that work on what the model is fed, as opposed to its weights or its shapes."""
        nodes = self.cutter.nodes
        units = [
            self._around(index)
            for index, node in enumerate(nodes)
            if node_id(node) not in on_cpu and node_id(node) in self._fed and not draws_random_numbers(node)
        ]
        fused = {index for unit in units for index in unit.nodes if index != unit.index}
        return [unit for unit in units if unit.index not in fused and all(map(self._can_be_fed, unit.inputs))]

    def element(self, name: str) -> int:
        """Return a value's element type, which is `UNDEFINED` if the graph states none."""
        return self.types[name].tensor_type.elem_type if name in self.types else TensorProto.UNDEFINED

    def needs_capture(self, unit: Unit) -> bool:
        """Return whether a trial of `unit` needs shapes or values from a run of the whole model."""
        return any(origin == "captured" or not is_static(self.types[name]) for name, origin in unit.inputs.items())

    def model_of(self, unit: Unit, feed: dict[str, Any]) -> onnx.ModelProto:
        """Return the unit as a model. `feed` tells the ranks that the graph does not."""
        model = self.cutter.submodel(unit.nodes, self.types)
        for value in model.graph.input:
            if shape_of(value.type) is None:
                value.type.CopyFrom(
                    helper.make_tensor_type_proto(self.element(value.name), [None] * feed[value.name].ndim)
                )
        return model

    def kind(self, unit: Unit) -> str:
        """Return a digest of all that may change what a vendor makes of the unit, except the values of weights."""
        cutter, numbers = self.cutter, dict[str, int]()
        exported = cutter.boundary(unit.nodes)[1]

        def describe(name: str, role: str = DATA) -> list[Any]:
            shape = shape_of(self.types[name]) if name in self.types else None
            sizes = shape and [size if isinstance(size, int) else None for size in shape]
            number = numbers.setdefault(name, len(numbers)) if name else None
            return [number, self.element(name), sizes, unit.inputs.get(name), name in exported, self._value(name, role)]

        described = [
            [
                [node.domain, node.op_type],
                sorted(each.SerializeToString(deterministic=True).hex() for each in node.attribute),
                [describe(name, self._roles.at(node, position).role) for position, name in enumerate(node.input)],
                [describe(name) for name in (*cutter.reads[index][len(node.input) :], *node.output)],
            ]
            for index in cutter.with_constants(unit.nodes)
            for node in [cutter.nodes[index]]
        ]
        opsets = sorted((opset.domain, opset.version) for opset in cutter.model.opset_import)
        # What is captured depends on the rest of the model, so such a verdict holds for models of its build only.
        context = self._architecture if self.needs_capture(unit) else None
        return hashlib.sha256(json.dumps([described, opsets, context]).encode()).hexdigest()[:32]

    @functools.cached_property
    def _architecture(self) -> str:
        graph = self.cutter.model.graph
        operators = sorted(node.op_type for node in nested_nodes(graph.node))
        values = [value.SerializeToString(deterministic=True).hex() for value in (*graph.input, *graph.output)]
        return hashlib.sha256(json.dumps([operators, values]).encode()).hexdigest()

    def _value(self, name: str, role: str) -> str | None:
        """Return a constant's values if they are an argument, such as axes or an exponent.

        Scales are weights. But a huge one, as a quantised attention mask has, breaks kernels that are sound otherwise.
        """
        tensor = self.cutter.weights.get(name)
        if tensor is None or tensors.is_external(tensor) or role == "zero_point":
            return None
        if role == "positive":
            return "huge" if (onnx.numpy_helper.to_array(tensor) > _HUGE_SCALE).any() else None
        if math.prod(tensor.dims) > _SMALL_CONSTANT or (role == DATA and math.prod(tensor.dims) > 1):
            return None
        return tensor.raw_data.hex() or repr(onnx.numpy_helper.to_array(tensor).tolist())

    def _around(self, index: int) -> Unit:
        cutter = self.cutter
        before = {cutter.maker.get(name) for name in cutter.reads[index]} - {None, *cutter.constant}
        after = {reader for name in cutter.nodes[index].output for reader in cutter.readers.get(name, ())}
        dequantisers = [each for each in before if each is not None and self._is(each, "DequantizeLinear")]
        quantisers = [each for each in after if self._is(each, "QuantizeLinear")]
        is_fused = dequantisers and quantisers and not self._is(index, "DequantizeLinear")
        nodes = sorted([*dequantisers, index, *quantisers]) if is_fused else [index]
        return Unit(index, nodes, {name: self._origin(name, nodes) for name in cutter.boundary(nodes)[0]})

    def _is(self, index: int, operator: str) -> bool:
        return self.cutter.nodes[index].op_type == operator

    def _origin(self, name: str, indices: list[int]) -> Origin:
        nodes = list(nested_nodes(self.cutter.nodes[index] for index in indices))
        if any(node.op_type == "Loop" and not _is_counted(node) for node in nodes):
            return "captured"  # invented values might never end it
        uses = (
            self._roles.at(node, position) for node in nodes for position, each in enumerate(node.input) if each == name
        )
        roles, element = {use.role for use in uses} - {DATA, "cache"}, self.element(name)
        if roles == {"mask"} and element in (*FLOATS, TensorProto.BOOL):
            return "mask"
        if roles:
            return "flag" if roles == {"flag"} else "captured"
        is_data = element in (*FLOATS, *_BYTES, TensorProto.BOOL) or name in self._integer_data
        return "invented" if is_data and name in self._fed else "captured"

    def _can_be_fed(self, name: str) -> bool:
        return (
            TensorProto.UNDEFINED < self.element(name) <= TensorProto.UINT64
            and self.element(name) != TensorProto.STRING
        )


def _is_counted(loop: onnx.NodeProto) -> bool:
    """Return whether only its count ends a loop, and nothing that it computes."""
    (body,) = subgraphs(loop)
    makers, name = {made: node for node in body.node for made in node.output}, body.output[0].name
    while name in makers and makers[name].op_type in ("Cast", "Identity"):
        name = makers[name].input[0]
    return bool(loop.input[0]) and (name not in makers or makers[name].op_type == "Constant")
