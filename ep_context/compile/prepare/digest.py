"""Name a model and its weights by content, whichever way they were saved."""

import functools
import hashlib
from pathlib import Path

import onnx
import onnx_ir as ir

from ep_context import tensors
from ep_context.files import sha256_of
from ep_context.payload import Payload
from ep_context.walk import all_tensors


class WeightDigests:
    """The SHA-256 of each span of weights in a folder, computed once."""

    def __init__(self, folder: Path) -> None:
        self.of_span = functools.cache(
            lambda location, offset, size: sha256_of(Payload(folder / location, offset, size).chunks())
        )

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
        location, offset, size = (entry.value for entry in tensor.external_data)
        tensors.point_at(tensor, digests.of_span(location, int(offset), int(size)), 0, int(size))
    canonical.graph.initializer.sort(key=lambda tensor: tensor.name)
    canonical.graph.value_info.sort(key=lambda value: value.name)
    canonical.metadata_props.sort(key=lambda entry: entry.key)
    canonical.opset_import.sort(key=lambda opset: opset.domain)
    return hashlib.sha256(canonical.SerializeToString(deterministic=True)).hexdigest()
