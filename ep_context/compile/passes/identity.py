"""Name a model's graph, weights and metadata apart, so that two models can be told to differ in only one of them."""

import hashlib
import json
import math

import onnx
from onnx import TensorProto

from ep_context import tensors
from ep_context.compile.messages import Identity
from ep_context.compile.passes.digest import WeightDigests
from ep_context.walk import all_graphs, all_nodes, all_tensors

_MAX_ARGUMENT_VALUES = 16


def identify(model: onnx.ModelProto, digests: WeightDigests) -> Identity:
    """Return the digests of a model as `read_source` gives it. None depends on how it was saved."""
    graph = onnx.ModelProto()
    graph.CopyFrom(model)
    metadata = [model.model_version, *sorted((entry.key, entry.value) for entry in model.metadata_props)]
    graph.ClearField("metadata_props")
    graph.ClearField("model_version")
    graph.opset_import.sort(key=lambda opset: opset.domain)
    for each in all_graphs(graph):
        each.ClearField("value_info")
        each.initializer.sort(key=lambda tensor: tensor.name)
    # In the order of their use, so that renaming a weight changes the graph alone, and swapping two is noticed.
    uses = (name for node in all_nodes(graph) for name in node.input)
    first_use = {name: position for position, name in enumerate(dict.fromkeys(uses))}
    weights = sorted(filter(_is_weight, all_tensors(graph)), key=lambda tensor: first_use.get(tensor.name, -1))
    values = [_take_values(tensor, digests) for tensor in weights]
    return {
        "graph_digest": _sha256(graph.SerializeToString(deterministic=True)),
        "weights_digest": _sha256(json.dumps(values).encode()),
        "metadata_digest": _sha256(json.dumps(metadata).encode()),
    }


def _is_weight(tensor: TensorProto) -> bool:
    """Return False for a few indices or flags, such as a shape or axes, which are part of the graph."""
    is_argument = tensor.data_type in (TensorProto.INT64, TensorProto.BOOL)
    return not (is_argument and math.prod(tensor.dims) <= _MAX_ARGUMENT_VALUES)


def _take_values(tensor: TensorProto, digests: WeightDigests) -> str:
    """Return a digest of the tensor's values, and leave only its name, type and shape in it."""
    if tensors.is_external(tensor):
        location, offset, size = (entry.value for entry in tensor.external_data)
        digest = digests.of_span(location, int(offset), int(size))
    else:
        digest = _sha256(TensorProto(raw_data=tensor.raw_data, string_data=tensor.string_data).SerializeToString())
    for field in ("raw_data", "string_data", "external_data", "data_location"):
        tensor.ClearField(field)
    return digest


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
