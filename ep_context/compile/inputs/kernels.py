"""Tell whether inputs are large enough for a model's pools. The CPU provider does not complain if they are not."""

from collections.abc import Mapping
from typing import Any

import onnx
from onnx import helper

from ep_context import attributes
from ep_context.signature import is_static, true_inputs


class Kernels:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        is_free = not all(is_static(value.type) for value in true_inputs(model.graph))
        pools = [node for node in model.graph.node if node.op_type in ("AveragePool", "LpPool", "MaxPool")]
        self._pools = {f"{node.output[0]}/epcache.pooled": node for node in pools if is_free}

    def watched(self) -> onnx.ModelProto:
        """Return a copy of the model that also gives the shape of each pool's input."""
        copy = onnx.ModelProto()
        copy.CopyFrom(self._model)
        copy.graph.node.extend(helper.make_node("Shape", node.input, [name]) for name, node in self._pools.items())
        copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in self._pools)
        return copy

    def fit(self, outputs: Mapping[str, Any]) -> bool:
        """Return whether every kernel fitted, given the outputs of the watched model."""
        sizes = (zip(outputs[name][2:], least_sizes(node), strict=False) for name, node in self._pools.items())
        return all(size >= least for pairs in sizes for size, least in pairs)


def least_sizes(pool: onnx.NodeProto) -> list[int]:
    """Return the least size of each spatial axis that holds the node's kernel, with its padding."""
    kernel, dilations, pads = (
        list(found.ints) if (found := attributes.find(pool, name)) else []
        for name in ("kernel_shape", "dilations", "pads")
    )
    if attributes.text(pool, "auto_pad").startswith("SAME"):
        return [1] * len(kernel)
    spans = ((size - 1) * step + 1 for size, step in zip(kernel, dilations or [1] * len(kernel), strict=False))
    return [max(span - sum(pads[axis :: len(kernel)]), 1) for axis, span in enumerate(spans)]
