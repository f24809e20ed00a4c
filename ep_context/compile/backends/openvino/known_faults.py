"""The nodes that OpenVINO's CPU plugin accepts and then computes wrongly.

Generated inputs show few of these faults, so the proof cannot be left to find them.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, shape_inference

from ep_context import attributes, tensors
from ep_context.compile.graph.dataflow import Dataflow, carried_inputs
from ep_context.compile.graph.operators import MOVING, active_dropouts
from ep_context.signature import is_static, value_types
from ep_context.walk import all_graphs, all_nodes, nested_nodes

_LONG = (TensorProto.INT64, TensorProto.UINT64)
_INTEGERS = (*_LONG, TensorProto.INT32, TensorProto.UINT32)
_TRANSFORMS = ("DFT", "STFT")
_TOWARDS_AN_ANGLE = MOVING | {"Cast", "Div", *_TRANSFORMS}
# From the first size on, narrowing loses whole numbers. From the second, a constant only stands for "no limit".
_NARROWED: dict[int, tuple[float, float]] = {
    TensorProto.INT64: (2**31 + 1, 2**63),
    TensorProto.UINT64: (2**31, np.inf),
    TensorProto.DOUBLE: (2**24, 1e30),
}


def known_faults(model: onnx.ModelProto, folder: Path) -> dict[int, str]:
    """Return why each such node must stay on the CPU, by its index. A fault in a subgraph counts for its node."""
    values = _Values(model, folder)
    dropped = {node.output[0] for node in active_dropouts(model)}
    faults: dict[str, Callable[[onnx.NodeProto], bool]] = {
        "OpenVINO divides integers as floats, which is inexact above 2^24": values.divides_data,
        "OpenVINO narrows 64-bit numbers to 32 bits, and these may not fit": values.needs_64_bits,
        "OpenVINO ignores antialias": lambda node: (
            node.op_type == "Resize" and bool(attributes.integer(node, "antialias", 0))
        ),
        "the angle of its bins turns on the sign of zero, in which OpenVINO differs": values.makes_angles,
        "OpenVINO mistakes sequence_lens unless the input's shape is fixed": values.has_ragged_sequences,
        "it reads a Dropout, whose removal by ONNX Runtime would rename a partition's input": lambda node: (
            not dropped.isdisjoint(node.input)
        ),
    }
    found: dict[int, str] = {}
    for index, outer in enumerate(model.graph.node):
        for reason, applies in faults.items():
            if index not in found and any(map(applies, nested_nodes([outer]))):
                found[index] = reason
    return found


class _Values:
    """Which values can be large. Shapes and indices cannot, so arithmetic on them stays compiled."""

    def __init__(self, model: onnx.ModelProto, folder: Path) -> None:
        graph, flow = model.graph, Dataflow(model)
        constants = [tensor for each in all_graphs(model) for tensor in each.initializer]
        self._types = _all_types(model)
        self._elements = {name: each.tensor_type.elem_type for name, each in self._types.items()}
        self._elements.update((tensor.name, tensor.data_type) for tensor in constants)
        inputs = [value.name for value in graph.input]

        large = [tensor.name for tensor in constants if _is_too_large(tensor, folder)]
        self._large = flow.downstream(large, lambda name: self._elements.get(name) in _NARROWED)
        self._fed = flow.downstream(inputs, lambda name: True)
        inexact = [t.name for t in constants if t.data_type in _INTEGERS and _has_size(t, folder, 2**24, 2**31 - 1)]
        sources = [*inputs, *large, *inexact]
        self._data = flow.downstream(sources, lambda name: self._elements.get(name) != TensorProto.BOOL)
        # Token ids and masks end as indices or floats. Other 64-bit inputs show by being returned or divided.
        from_inputs = flow.downstream(inputs, self._is_long)
        self._exact = flow.upstream((value.name for value in graph.output), from_inputs.__contains__)
        exact_nodes = (n for n in all_nodes(model) if self.divides_data(n) or self._reads_large(n))
        operands = [name for node in exact_nodes for name in carried_inputs(node)]
        self._exact |= flow.upstream(operands, lambda name: name in self._data and self._is_long(name))

        plain = {name for node in all_nodes(model) if node.op_type in _TOWARDS_AN_ANGLE for name in node.output}
        tangents = [name for node in all_nodes(model) if node.op_type == "Atan" for name in node.input]
        self._angles = flow.upstream(tangents, plain.__contains__)

    def makes_angles(self, node: onnx.NodeProto) -> bool:
        return node.op_type in _TRANSFORMS and not self._angles.isdisjoint(node.output)

    def divides_data(self, node: onnx.NodeProto) -> bool:
        return node.op_type in ("Div", "Mod") and any(
            name in self._data and self._elements.get(name) in _INTEGERS for name in node.input
        )

    def needs_64_bits(self, node: onnx.NodeProto) -> bool:
        return self._reads_large(node) or not self._exact.isdisjoint(node.output)

    def has_ragged_sequences(self, node: onnx.NodeProto) -> bool:
        recurrent = node.op_type in ("GRU", "LSTM", "RNN") and not self._fed.isdisjoint(node.input[4:5])
        return recurrent and not is_static(self._types.get(node.input[0], onnx.TypeProto()))

    def _reads_large(self, node: onnx.NodeProto) -> bool:
        return not self._large.isdisjoint([*carried_inputs(node), *node.output])

    def _is_long(self, name: str) -> bool:
        return self._elements.get(name) in _LONG


def _all_types(model: onnx.ModelProto) -> dict[str, onnx.TypeProto]:
    """Return the types of the values of every graph. Preparation infers types in the main graph only."""
    nested = len(list(all_graphs(model))) > 1
    graphs = [*all_graphs(shape_inference.infer_shapes(model))] if nested else []
    return {name: each for graph in (*graphs, model.graph) for name, each in value_types(graph).items()}


def _is_too_large(tensor: TensorProto, folder: Path) -> bool:
    return tensor.data_type in _NARROWED and _has_size(tensor, folder, *_NARROWED[tensor.data_type])


def _has_size(tensor: TensorProto, folder: Path, least: float, below: float) -> bool:
    """Return whether some value's magnitude lies between the two. A large tensor is read a chunk at a time."""
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    if tensors.is_external(tensor):
        chunks = tensors.external_payload(tensor, folder.joinpath).chunks()
    else:
        chunks = iter([tensor.raw_data])
    sizes = (np.abs(np.frombuffer(chunk, dtype).astype(np.float64)) for chunk in chunks)
    return any(((each >= least) & (each < below)).any() for each in sizes)
