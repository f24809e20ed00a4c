"""Match constants by content: to share equal ones, and to name a model whichever way it was saved."""

import functools
import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from ep_context import tensors
from ep_context.files import sha256_of
from ep_context.payload import Payload
from ep_context.randomness import RANDOM_OPERATORS
from ep_context.walk import all_tensors

_DRAW = "epcache.draw"
_HASHERS = 4


class Contents:
    """The SHA-256 of each span of weights in a folder, computed once."""

    def __init__(self, folder: Path) -> None:
        self.of_span = functools.cache(
            lambda location, offset, size: sha256_of(Payload(folder / location, offset, size).chunks())
        )

    def of_tensor(self, tensor: ir.TensorProtocol) -> object:
        if isinstance(tensor, ir.ExternalTensor):
            return self.of_span(str(tensor.location), tensor.offset or 0, tensor.length)
        if tensor.dtype.is_string():
            return tuple(tensor.numpy().flat)
        return tensor.tobytes()


def share_constants(model: ir.Model, contents: Contents) -> int:
    """Keep one of each set of initializers with equal type, shape and content. Returns how many went.

    onnx-ir's passes for this would read large weights into memory to compare them.
    """
    graph = model.graph
    first: dict[object, ir.Value] = {}
    before = len(graph.initializers)
    large = [
        each.const_value for each in graph.initializers.values() if isinstance(each.const_value, ir.ExternalTensor)
    ]
    with ThreadPoolExecutor(_HASHERS) as threads:
        list(threads.map(contents.of_tensor, large))
    for name, value in list(graph.initializers.items()):
        tensor = value.const_value
        if tensor is None or value.is_graph_output():
            continue
        twin = first.setdefault((tensor.dtype, tuple(tensor.shape), contents.of_tensor(tensor)), value)
        if twin is not value:
            value.replace_all_uses_with(twin)
            del graph.initializers[name]
    return before - len(graph.initializers)


def merge_duplicate_nodes(model: ir.Model) -> int:
    before = len(model.graph)
    # onnx-ir does not know every random operator, so each draw gets an attribute that no other has.
    draws = [node for node in model.graph if node.op_type in RANDOM_OPERATORS]
    for number, node in enumerate(draws):
        node.attributes[_DRAW] = ir.AttrInt64(_DRAW, number)
    passes.CommonSubexpressionEliminationPass()(model)
    for node in draws:
        del node.attributes[_DRAW]
    return before - len(model.graph)


def content_digest(model: onnx.ModelProto, contents: Contents) -> str:
    """A SHA-256 over the graph and the values of its weights, but not over where they are kept."""
    canonical = onnx.ModelProto()
    canonical.CopyFrom(model)
    for tensor in filter(tensors.is_external, all_tensors(canonical)):
        location, offset, size = (entry.value for entry in tensor.external_data)
        tensors.point_at(tensor, contents.of_span(location, int(offset), int(size)), 0, int(size))
    canonical.graph.initializer.sort(key=lambda tensor: tensor.name)
    canonical.graph.value_info.sort(key=lambda value: value.name)
    canonical.metadata_props.sort(key=lambda entry: entry.key)
    canonical.opset_import.sort(key=lambda opset: opset.domain)
    return hashlib.sha256(canonical.SerializeToString(deterministic=True)).hexdigest()
