"""Name a model and its weights by content, whichever way they were saved."""

import hashlib
import json
import math
import mmap
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx import TensorProto

from ep_context import tensors
from ep_context.compile.messages import Identity
from ep_context.payload import Payload
from ep_context.walk import all_graphs, all_nodes, all_tensors
from epcache_base.files import sha256_of_chunks

_HASHERS = 4
_Span = tuple[str, int, int]
_MAX_ARGUMENT_VALUES = 16


class WeightDigests:
    """The SHA-256 of each span of weights in a folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._started: dict[_Span, Future[str]] = {}

    def start(self, model: onnx.ModelProto) -> None:
        """Begin to hash the model's weights in other threads, while the caller works on its graph."""
        spans = {_span_of(tensor) for tensor in all_tensors(model) if tensors.is_external(tensor)}
        threads = ThreadPoolExecutor(_HASHERS)
        for location, offset, size in sorted(spans, key=lambda span: -span[2]):
            self._started[location, offset, size] = threads.submit(
                _sha256_of_span, self._folder / location, offset, size
            )
        threads.shutdown(wait=False)

    def of_span(self, location: str, offset: int, size: int | None) -> str:
        """Return the digest of that part of a file."""
        if size and (started := self._started.get((location, offset, size))):
            return started.result()
        return sha256_of_chunks(Payload(self._folder / location, offset, size).chunks())

    def of_tensor(self, tensor: ir.TensorProtocol) -> object:
        """Return a value that is equal for tensors with equal contents: a digest, or a small tensor's data."""
        if isinstance(tensor, ir.ExternalTensor):
            return self.of_span(str(tensor.location), tensor.offset or 0, tensor.length)
        if tensor.dtype.is_string():
            return tuple(tensor.numpy().flat)
        return tensor.tobytes()


def content_digest(model: onnx.ModelProto, digests: WeightDigests) -> str:
    """Return a SHA-256 over the graph and the values of its weights, but not over where they are kept."""
    canonical = onnx.ModelProto()
    canonical.CopyFrom(model)
    for tensor in filter(tensors.is_external, all_tensors(canonical)):
        location, offset, size = _span_of(tensor)
        tensors.point_at(tensor, digests.of_span(location, offset, size), 0, size)
    canonical.graph.initializer.sort(key=lambda tensor: tensor.name)
    canonical.graph.value_info.sort(key=lambda value: value.name)
    canonical.metadata_props.sort(key=lambda entry: entry.key)
    canonical.opset_import.sort(key=lambda opset: opset.domain)
    return hashlib.sha256(canonical.SerializeToString(deterministic=True)).hexdigest()


def _span_of(tensor: onnx.TensorProto) -> _Span:
    location, offset, size = (entry.value for entry in tensor.external_data)
    return location, int(offset), int(size)


def _sha256_of_span(path: Path, offset: int, size: int) -> str:
    """Hash a span in one call, since a thread that read in chunks would wait for the interpreter's lock after each."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        return hashlib.sha256(memoryview(mapped)[offset : offset + size]).hexdigest()


def identify(model: onnx.ModelProto, digests: WeightDigests) -> Identity:
    """Return digests of a source's graph, weights and metadata, which tell in what two models differ."""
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
        digest = digests.of_span(*_span_of(tensor))
    else:
        digest = _sha256(TensorProto(raw_data=tensor.raw_data, string_data=tensor.string_data).SerializeToString())
    for field in ("raw_data", "string_data", "external_data", "data_location"):
        tensor.ClearField(field)
    return digest


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
