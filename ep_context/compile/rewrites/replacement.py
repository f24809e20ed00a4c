"""The nodes that take one node's place, as they are written down."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from ep_context.compile.graph.names import node_id
from ep_context.signature import Shape, shape_of


class Replacement:
    def __init__(self, node: onnx.NodeProto, types: Mapping[str, onnx.TypeProto], model: onnx.ModelProto) -> None:
        self.node = node
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        self.opset = next((opset.version for opset in model.opset_import if not opset.domain), 0)
        self._types = types
        self._model = model
        self._numbers = itertools.count()

    def inputs(self, count: int) -> list[str]:
        """Return the node's first `count` inputs, with an empty name for each that it lacks."""
        return [*self.node.input, *[""] * count][:count]

    def outputs(self, count: int) -> list[str]:
        """Return the node's first `count` outputs, with an empty name for each that it lacks."""
        return [*self.node.output, *[""] * count][:count]

    def shape(self, name: str) -> Shape:
        """Return the shape of a value of the model; it is empty if the rank is unknown."""
        return shape_of(self._types.get(name, onnx.TypeProto())) or []

    def dtype(self, name: str) -> np.dtype[Any]:
        """Return the element type of a value of the model."""
        return helper.tensor_dtype_to_np_dtype(self._types[name].tensor_type.elem_type)

    def new_name(self) -> str:
        """Return an unused name for a node or a value."""
        return f"{node_id(self.node)}/rewritten/{next(self._numbers)}"

    def add(self, operator: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        """Add a node and return its output. An input that is no name becomes a constant; Python's numbers as int64."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        output = output or self.new_name()
        self.nodes.append(helper.make_node(operator, names, [output], self.new_name(), **attributes))
        return output

    def slice(self, value: str, axis: int, start: int, end: int, step: int = 1) -> str:
        """Add a `Slice` along one axis, and return its output."""
        return self.add("Slice", value, [start], [end], [axis], [step])

    def size(self, value: str, axis: int) -> str:
        """Return a scalar with the size of an axis."""
        return self.add("Gather", self.add("Shape", value), axis)

    def as_model(self, nodes: list[onnx.NodeProto]) -> onnx.ModelProto:
        """Return `nodes` as a model with the node's inputs and outputs."""
        inputs, outputs = (
            [helper.make_value_info(name, self._types.get(name, onnx.TypeProto())) for name in names if name]
            for names in (dict.fromkeys(self.node.input), self.node.output)
        )
        graph = helper.make_graph(nodes, "replacement", inputs, outputs, self.constants)
        return onnx.ModelProto(ir_version=self._model.ir_version, opset_import=self._model.opset_import, graph=graph)

    def inner_types(self) -> list[onnx.ValueInfoProto]:
        """Return the types of the new values, which a cut between them needs."""
        values = list(shape_inference.infer_shapes(self.as_model(self.nodes)).graph.value_info)
        for dim in (dim for value in values for dim in value.type.tensor_type.shape.dim):
            dim.ClearField("dim_param")  # each inference would invent the same names for other sizes
        return values

    def _constant(self, values: Any) -> str:
        array = np.asarray(values, values.dtype if isinstance(values, np.ndarray | np.generic) else np.int64)
        self.constants.append(numpy_helper.from_array(array, self.new_name()))
        return self.constants[-1].name
