"""Name a model and its weights by content, whichever way they were saved."""

import hashlib
import mmap
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import onnx
import onnx_ir as ir

from ep_context import tensors
from ep_context.payload import Payload
from ep_context.walk import all_tensors
from epcache_base.files import sha256_of_chunks

_HASHERS = 4
_Span = tuple[str, int, int]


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
            self._started[location, offset, size] = threads.submit(_sha256, self._folder / location, offset, size)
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


def _sha256(path: Path, offset: int, size: int) -> str:
    """Hash a span in one call, since a thread that read in chunks would wait for the interpreter's lock after each."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        return hashlib.sha256(memoryview(mapped)[offset : offset + size]).hexdigest()
