"""Cut single nodes out of a model, and tell which of them are of one kind."""

import hashlib
import json
import math
from collections.abc import Collection, Iterable
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

from ep_context import tensors
from ep_context.compile.graph.constants import is_plain_number
from ep_context.compile.graph.dataflow import Dataflow
from ep_context.compile.graph.names import IN_PLACE, node_id
from ep_context.compile.graph.operators import draws_random_numbers
from ep_context.compile.graph.shapes import FLOATS
from ep_context.compile.inputs.roles import DATA
from ep_context.compile.verify.survey import Survey
from ep_context.payload import Payload
from ep_context.signature import is_static, shape_of
from ep_context.walk import nested_nodes, subgraphs
from epcache_base.files import sha256_of_chunks

Origin = Literal["invented", "flag", "mask", "captured"]
"""Where a trial gets an input: data is invented, and what has to fit the rest of the model is taken from a run."""

_SMALL_CONSTANT = 16
_GLIMPSE_BYTES = 4096
_MAGNITUDES = (0, 2.0**-14, 2.0**-7, 256, 2048, 1e4, 65504, 2.0**24, 2.0**31)
"""Where a constant passes one of these, some number format starts to lose it, its square or its inverse."""
_BYTES = (TensorProto.INT8, TensorProto.UINT8)


class Unit(NamedTuple):
    """A node. In a quantised model, also the conversions around it, which compilers fuse with it."""

    index: int  # type: ignore[assignment]
    nodes: list[int]
    inputs: dict[str, Origin]


class Units:
    def __init__(self, survey: Survey) -> None:
        self.survey = survey
        self.cutter = survey.cutter
        self.types = survey.types
        self.element = survey.element
        self.roles = survey.reference.generator.roles
        self.fed = set(self.roles.of_inputs)
        """The values that depend on what the model is fed, as opposed to its weights or its shapes."""
        for node, reads in zip(self.cutter.nodes, self.cutter.reads, strict=True):
            if node.op_type not in ("Shape", "Size") and not self.fed.isdisjoint(reads):
                self.fed.update(node.output)
        data = (name for name, role in self.roles.of_inputs.items() if not role.is_bounded)
        flow = Dataflow(self.cutter.model)
        self.integer_data = flow.downstream(data, lambda name: self.element(name) not in (*FLOATS, TensorProto.BOOL))

    def on_data(self, compiled: Collection[str]) -> list[Unit]:
        """Return those of the `compiled` nodes that work on what the model is fed."""
        units = [
            self._around(index)
            for index, node in enumerate(self.cutter.nodes)
            if node_id(node) in compiled and node_id(node) in self.fed and not draws_random_numbers(node)
        ]
        fused = {index for unit in units for index in unit.nodes if index != unit.index}
        alone = (unit for unit in units if unit.index not in fused)
        return [unit for unit in alone if all(is_plain_number(self.element(name)) for name in unit.inputs)]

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

        def describe(name: str, role: str = DATA, operator: str = "") -> list[Any]:
            shape = shape_of(self.types[name]) if name in self.types else None
            sizes = shape and [size if isinstance(size, int) else None for size in shape]
            number = numbers.setdefault(name, len(numbers)) if name else None
            return [
                number,
                self.element(name),
                sizes,
                unit.inputs.get(name),
                name in exported,
                self._value(name, role, operator),
            ]

        described = [
            [
                [node.domain, node.op_type],
                sorted(each.SerializeToString(deterministic=True).hex() for each in node.attribute),
                [
                    describe(name, self.roles.at(node, position).role, node.op_type)
                    for position, name in enumerate(node.input)
                ],
                [describe(name) for name in (*cutter.reads[index][len(node.input) :], *node.output)],
            ]
            for index in cutter.with_constants(unit.nodes)
            for node in [cutter.nodes[index]]
        ]
        opsets = sorted((opset.domain, opset.version) for opset in cutter.model.opset_import)
        return hashlib.sha256(json.dumps([described, opsets]).encode()).hexdigest()

    def weight_bytes(self, unit: Unit) -> int:
        """Return the size of the unit's constants."""
        return sum(tensors.byte_size(self.cutter.weights[name]) for name in self.cutter.weights_of(unit.nodes))

    def weights_digest(self, unit: Unit) -> list[str]:
        """Return a digest of each of the unit's constants."""
        return [sha256_of_chunks(self._bytes_of(name)) for name in self.cutter.weights_of(unit.nodes)]

    def weights_glimpse(self, unit: Unit) -> list[bytes]:
        """Return the start of each of the unit's constants, which tells nodes apart at little cost."""
        return [b"".join(self._bytes_of(name, _GLIMPSE_BYTES)) for name in self.cutter.weights_of(unit.nodes)]

    def _bytes_of(self, name: str, limit: int | None = None) -> Iterable[bytes]:
        tensor = self.cutter.weights[name]
        if not tensors.is_external(tensor):
            return [tensor.raw_data or repr(onnx.numpy_helper.to_array(tensor).tolist()).encode()]
        span = tensors.external_payload(tensor, self.survey.folder.joinpath)
        return Payload(span.path, span.offset, min(span.size, limit or span.size)).chunks()

    def _value(self, name: str, role: str, operator: str) -> object:
        """Return a constant's values if they are an argument, such as axes or an exponent.

        Of weights, scales and operands it tells only how large they are, since extreme ones break sound kernels.
        """
        tensor = self.cutter.weights.get(name)
        if tensor is None or role == "zero_point":
            return None
        is_float, is_operand = tensor.data_type in FLOATS, operator in ("Add", "Div", "Mul", "Sub")
        is_few = not tensors.is_external(tensor) and math.prod(tensor.dims) <= (1 if role == DATA else _SMALL_CONSTANT)
        if is_few and role != "positive" and not (is_float and is_operand):
            return b"".join(self._bytes_of(name)).hex()
        values = self.survey.constants.values(name)
        if not values.size or not (is_float or is_operand):
            return None
        sizes = np.abs(values.astype(np.float64))
        ends = (sizes.max(), sizes.min()) if operator == "Div" else (sizes.max(),)
        return [int(np.searchsorted(_MAGNITUDES, end)) for end in ends], bool(values.max() < 0)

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
        if any(node.name.endswith(IN_PLACE) and name in node.input[3:5] for node in nodes):
            return "captured"  # a device leaves a cache's unused rows as they are, where the CPU provider clears them
        uses = (
            self.roles.at(node, position) for node in nodes for position, each in enumerate(node.input) if each == name
        )
        roles, element = {use.role for use in uses} - {DATA, "cache"}, self.element(name)
        if roles == {"mask"} and element in (*FLOATS, TensorProto.BOOL):
            return "mask"
        if roles:
            return "flag" if roles == {"flag"} else "captured"
        is_data = element in (*FLOATS, *_BYTES, TensorProto.BOOL) or name in self.integer_data
        return "invented" if is_data and name in self.fed else "captured"


def _is_counted(loop: onnx.NodeProto) -> bool:
    """Return whether only its count ends a loop, and nothing that it computes."""
    (body,) = subgraphs(loop)
    makers, name = {made: node for node in body.node for made in node.output}, body.output[0].name
    while name in makers and makers[name].op_type in ("Cast", "Identity"):
        name = makers[name].input[0]
    return bool(loop.input[0]) and (name not in makers or makers[name].op_type == "Constant")
