"""Write the quantised graph for a choice of widths, with QuantizeLinear and DequantizeLinear around each node.

The forms are those that an NPU's provider fuses, and any runtime can run them as they stand.
"""

import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ep_context import attributes
from ep_context.compile.graph.names import rename_inputs
from ep_context.compile.quantise.layout import NORMS
from ep_context.compile.quantise.weights import SIGNED, UNSIGNED, Array, Encoding, Integers, Weights, encoding_for
from ep_context.compile.quantise.widths import Unit, Units, Widths
from ep_context.walk import values_read

_HEADROOM = 1.5
"""Other inputs reach further than those of the calibration, and 16 bits can spare the room."""
_FIXED = {"Sigmoid": (2.0**-16, 0), "Softmax": (2.0**-16, 0), "Tanh": (2.0**-15, 32768)}
"""The only 16-bit encodings that the NPU gives these outputs."""
_LARGEST_BIAS = 2**30
_UNROUNDED = "/epcache.unrounded"


class _Rounded(NamedTuple):
    """A layer's weights as integers."""

    integers: Integers
    bias: Array | None
    """It makes up for the mean of what rounding the weights costs."""


class Writer:
    def __init__(self, units: Units, weights: Weights) -> None:
        self.units = units
        self.weights = weights
        self.encoding = functools.cache(self._encoding)
        self.layer = functools.cache(self._layer)

    def quantised(self, widths: Widths) -> onnx.ModelProto:
        """Return the model in which each unit has at least its width."""
        return _Graph(self).quantised(widths)

    def rounding_only(self, units: Collection[Unit], bits: int) -> onnx.ModelProto:
        """Return the float model in which only these units are rounded."""
        return _Graph(self).rounding_only(units, bits)

    def _encoding(self, unit: Unit, bits: int) -> Encoding:
        found, operator = self.units.range[unit], self.units.describe(unit)[1]
        if bits == 16 and operator in _FIXED:
            return Encoding(np.array(_FIXED[operator][0], np.float32), np.array(_FIXED[operator][1], np.uint16))
        if bits == 8:
            return encoding_for(found.low, found.high, UNSIGNED[8])
        return encoding_for(_HEADROOM * found.low, _HEADROOM * found.high, UNSIGNED[16])

    def _layer(self, index: int, bits: int) -> _Rounded:
        layout = self.units.layout
        node, layer = layout.cutter.nodes[index], layout.layers[index]
        weight = layout.cutter.weights[layer.weight]
        bias = self.weights.values(layout.cutter.weights[layer.bias]) if layer.bias else None
        least_scale = np.zeros(())
        if bias is not None and layer.adder is None:  # it has the input's scale times the weights', in 32 bits
            least_scale = np.abs(bias) / (self.encoding(self.units.of_value[node.input[0]], 16).scale * _LARGEST_BIAS)
            least_scale = least_scale.max() if layer.axis is None else least_scale
        if node.op_type in NORMS:
            values = self.weights.values(weight)
            reach = float(least_scale) * 2 ** (bits - 1)
            ends = min(values.min(), -reach), max(values.max(), reach)
            encoding = encoding_for(*ends, UNSIGNED[bits], symmetric=bits == 16)
            return _Rounded(Integers(self.weights.quantised(weight.name, values, encoding), encoding), bias)
        integers = self.weights.by_channel(weight, layer.axis, bits, least_scale)
        if bias is not None and (means := self.units.ranges.channel_means.get(index)) is not None:
            bias = bias + self.weights.mean_error(weight, integers, means, attributes.integer(node, "group", 1))
        return _Rounded(integers, bias)


class _Graph:
    """One graph, as it is being written."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._units = writer.units
        self._layout = writer.units.layout
        self._nodes: list[onnx.NodeProto] = []
        self._constants = dict(self._layout.cutter.weights)
        self._floats: dict[str, str] = {}
        """For a value that was made as integers, its name once it is float again."""
        self._same: dict[str, str] = {}
        """For the output of a node that is left out, the value that it equals."""
        self._versions: dict[tuple[str, int], str] = {}
        self._biases: dict[int, dict[str, Array]] = {}
        """For a node that adds a MatMul's bias, that constant's corrected values."""

    def quantised(self, widths: Widths) -> onnx.ModelProto:
        node_widths = self._units.node_widths(widths)
        for index, original in enumerate(self._layout.cutter.nodes):
            node = _copy(original)
            # An integer is never NaN, and an NPU's IsNaN can get that wrong.
            if (guarded := self._layout.guarded(index)) and guarded in self._floats:
                self._same[node.output[0]], self._floats[node.output[0]] = guarded, self._floats[guarded]
                continue
            if index not in node_widths:
                rename_inputs(node, self._floats)
                self._nodes.append(node)
                continue
            bits = node_widths[index]
            for position in self._layout.operands[index]:
                node.input[position] = self._operand(index, node.input[position], bits)
            if node.op_type == "MatMul" and bits == 16 and original.input[1] in self._units.of_value:
                node.input[1] = self._signed(original.input[1], node.input[1], node.output[0])
            others = set(range(len(node.input))).difference(self._layout.operands[index])
            for position in others:
                node.input[position] = self._floats.get(node.input[position], node.input[position])
            if index in self._layout.layers:
                own = bits if node.op_type in NORMS else widths[Unit("weights", node.output[0])]
                self._give_weights(index, node, own, bits)
            self._add_rounded(node, dict.fromkeys(node.output, bits))
        return self._model()

    def rounding_only(self, units: Collection[Unit], bits: int) -> onnx.ModelProto:
        names = {unit.name: bits for unit in units if unit.kind == "activation"}
        layers = {self._units.layer[unit] for unit in units if unit.kind == "weights"}
        for name in (value.name for value in self._layout.cutter.model.graph.input if value.name in names):
            self._floats[name] = self._version(name, bits)
        for index, original in enumerate(self._layout.cutter.nodes):
            node = _copy(original)
            rename_inputs(node, self._floats | {n: self._constant(v) for n, v in self._biases.get(index, {}).items()})
            if index in layers:
                self._give_weights(index, node, bits, None)
            self._add_rounded(node, names)
        return self._model()

    def _add_rounded(self, node: onnx.NodeProto, widths: Mapping[str, int]) -> None:
        """Add a node, and round those of its outputs that have a width."""
        self._nodes.append(node)
        for position, name in enumerate(node.output):
            if name in widths:
                is_output = name in self._layout.cutter.graph_outputs
                node.output[position] = name + _UNROUNDED * is_output
                encoding = self._writer.encoding(self._units.of_value[name], widths[name])
                rounded = self._round(node.output[position], encoding, name if is_output else f"{name}/{widths[name]}")
                self._floats[name] = self._versions[name, widths[name]] = rounded

    def _operand(self, index: int, name: str, bits: int) -> str:
        if name not in self._layout.constants:
            return self._version(name, bits)
        values, key = self._writer.weights.values(self._constants[name]), name
        if name in self._biases.get(index, {}):
            values = self._biases[index][name]
            key = f"{name} {hash(values.tobytes())}"
        low = max(values.min(initial=0), self._units.ranges.mask_value if name in self._layout.masked else -np.inf)
        encoding = encoding_for(low, values.max(initial=0), UNSIGNED[bits])
        return self._dequantised(Integers(self._writer.weights.quantised(key, values, encoding), encoding))

    def _version(self, name: str, bits: int) -> str:
        """Return a value as it is after integers of this width."""
        name = self._same.get(name, name)
        if (name, bits) not in self._versions:
            encoding = self._writer.encoding(self._units.of_value[name], bits)
            self._versions[name, bits] = self._round(self._floats.get(name, name), encoding, f"{name}/{bits}")
        return self._versions[name, bits]

    def _signed(self, name: str, version: str, product: str) -> str:
        """Return a MatMul's second activation as signed integers. A provider may cut unsigned ones to 8 bits."""
        found = self._units.range[self._units.of_value[name]]
        encoding = encoding_for(_HEADROOM * found.low, _HEADROOM * found.high, SIGNED[16], symmetric=True)
        return self._round(version, encoding, f"{product}/epcache.signed")

    def _give_weights(self, index: int, node: onnx.NodeProto, bits: int, node_bits: int | None) -> None:
        """Have a layer read rounded weights. Without `node_bits`, all else in it stays float."""
        layer, (integers, bias) = self._layout.layers[index], self._writer.layer(index, bits)
        if node.op_type == "Gather" and node_bits:
            self._look_up(node, integers, node_bits)
            return
        node.input[node.op_type != "Gather"] = self._dequantised(integers)
        if bias is None:
            return
        if layer.adder is not None:
            self._biases[layer.adder] = {layer.bias: bias}
        elif not node_bits:
            node.input[2] = self._constant(bias)
        else:
            fed = self._units.of_value[self._layout.cutter.nodes[index].input[0]]
            scale = np.asarray(self._writer.encoding(fed, node_bits).scale * integers.encoding.scale)
            whole = np.round(bias.astype(np.float64) / scale).clip(1 - 2**31, 2**31 - 1).astype(np.int32)
            encoding = Encoding(scale, np.zeros(scale.shape, np.int32), 0 if scale.ndim else None)
            node.input[2] = self._dequantised(Integers(self._constants[self._constant(whole)], encoding))

    def _look_up(self, node: onnx.NodeProto, table: Integers, bits: int) -> None:
        """Make a Gather the product of a row of integers and that row's scale, as it takes only one scale itself."""
        weights, name = self._writer.weights, node.output[0]
        own_bits = 8 * table.encoding.zero.dtype.itemsize
        original = self._constants[node.input[0]]
        unsigned = table.encoding._replace(zero=np.array(2 ** (own_bits - 1), f"uint{own_bits}"))
        whole_numbers = Encoding(np.array(1, np.float32), unsigned.zero)
        scales = table.encoding.scale[:, None]
        of_scales = encoding_for(0, scales.max(), UNSIGNED[16])
        parts = (
            Integers(weights.quantised(original.name, weights.values(original), unsigned), whole_numbers),
            Integers(weights.quantised(f"{original.name} {own_bits} scales", scales, of_scales), of_scales),
        )
        factors = []
        for kind, part in zip(("row", "scale"), parts, strict=True):
            found = self._add("Gather", [self._dequantised(part), node.input[1]], f"{name}/epcache.{kind}")
            found = self._round(found, part.encoding, f"{found}/found")
            if (part_bits := 8 * part.encoding.zero.dtype.itemsize) != bits:
                low, high = (-(2 ** (part_bits - 1)), 2 ** (part_bits - 1)) if kind == "row" else (0, scales.max())
                found = self._round(found, encoding_for(low, high, UNSIGNED[bits]), f"{found}/{bits}")
            factors.append(found)
        node.CopyFrom(helper.make_node("Mul", factors, [name], node.name))

    def _round(self, name: str, encoding: Encoding, result: str) -> str:
        arguments = [self._constant(encoding.scale), self._constant(encoding.zero)]
        integers = self._add("QuantizeLinear", [name, *arguments], f"{result}/epcache.integers")
        is_output = result in self._layout.cutter.graph_outputs
        return self._add("DequantizeLinear", [integers, *arguments], result if is_output else f"{result}/epcache")

    def _dequantised(self, integers: Integers) -> str:
        tensor, (scale, zero, axis) = integers
        self._constants[tensor.name] = tensor
        inputs = [tensor.name, self._constant(scale), self._constant(zero)]
        return self._add("DequantizeLinear", inputs, f"epcache.weights/{len(self._nodes)}", axis=axis)

    def _add(self, operator: str, inputs: list[str], output: str, **how: Any) -> str:
        self._nodes.append(helper.make_node(operator, inputs, [output], **how))
        return output

    def _constant(self, values: Array) -> str:
        name = f"epcache.constant/{len(self._constants)}"
        self._constants[name] = numpy_helper.from_array(np.asarray(values), name)
        return name

    def _model(self) -> onnx.ModelProto:
        source = self._layout.cutter.model
        read = {name for node in self._nodes for name in values_read(node)} | self._layout.cutter.graph_outputs
        nodes = [node for node in self._nodes if node.op_type != "IsNaN" or node.output[0] in read]
        constants: list[TensorProto] = [tensor for name, tensor in self._constants.items() if name in read]
        graph = helper.make_graph(nodes, source.graph.name, source.graph.input, source.graph.output, constants)
        return onnx.ModelProto(
            ir_version=source.ir_version,
            opset_import=source.opset_import,
            metadata_props=source.metadata_props,
            graph=graph,
        )


def _copy(node: onnx.NodeProto) -> onnx.NodeProto:
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    return copy
