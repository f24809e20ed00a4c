"""Look at the values of a model's constants, without copying the large ones."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from ep_context import tensors

_MAX_VALUES = 1 << 20
"""A larger constant is a layer's weights, which tell little of a graph's meaning and take long to read."""


class Constants:
    def __init__(self, graph: onnx.GraphProto, folder: Path) -> None:
        """Know the initializers of `graph`, whose large ones lie in `folder`."""
        self._tensors = {tensor.name: tensor for tensor in graph.initializer}
        self._folder = folder

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def values(self, name: str) -> NDArray[Any]:
        """Return a constant's numbers in a row. There are none if it is no constant, too large, or of an odd type."""
        tensor = self._tensors.get(name)
        if tensor is None or not is_plain_number(tensor.data_type) or math.prod(tensor.dims) > _MAX_VALUES:
            return np.empty(0)
        if not tensors.is_external(tensor):
            return numpy_helper.to_array(tensor).ravel()
        span = tensors.external_payload(tensor, self._folder.joinpath)
        return np.frombuffer(span.read(), helper.tensor_dtype_to_np_dtype(tensor.data_type))

    def is_matrix(self, name: str) -> bool:
        """Return whether it is a constant with several rows and columns, as learned weights and tables are."""
        return name in self._tensors and sum(size > 1 for size in self._tensors[name].dims) > 1


def is_plain_number(element: int) -> bool:
    """Return whether NumPy has the element type, as a number or a boolean."""
    return TensorProto.UNDEFINED < element <= TensorProto.UINT64 and element != TensorProto.STRING


def weight_names(graph: onnx.GraphProto) -> set[str]:
    """Return the names of the weights, with those under which the graph reads quantised ones."""
    names = {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear", "Cast") and node.input[0] in names:
            names.update(node.output)
    return names
