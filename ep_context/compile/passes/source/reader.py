"""Read a source model so that its large tensors point at their bytes, in place wherever they can."""

import functools
import itertools
import math
import os
import posixpath
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ep_context import attributes, tensors
from ep_context.compile.passes.source.limits import require_bounded_graph, require_bounded_weights
from ep_context.graph import ContextGraph
from ep_context.payload import Payload
from ep_context.reader import LARGE_BYTES, read_graph
from ep_context.walk import all_graphs, all_nodes, all_tensors, context_nodes
from epcache_base.paths import normal_path, require_portable
from epcache_base.problems import ModelError

_CONVERTED_FILE = "converted.data"
_CONVERTED_ALIGNMENT = 64
_MAX_SPLIT_BYTES = 1 << 16


class UploadedWeights:
    """Finds the uploaded file that a weight location names, and remembers which were asked for."""

    def __init__(self, folder: Path, files: Mapping[str, str], model: onnx.ModelProto) -> None:
        self.read: set[str] = set()
        self._folder = folder
        self._files = files
        external = filter(tensors.is_external, all_tensors(model))
        spelled = sorted(set(map(tensors.location_of, external)))
        locations = set(map(normal_path, spelled))
        # A new request cannot have a file under an unsafe path, but a version that a release stored can.
        require_portable(each for each in spelled if each not in files or not locations <= files.keys())
        self._names = Counter(map(posixpath.basename, locations))

    def __call__(self, location: str) -> Path | None:
        """Return the uploaded file for `location`, or None if there is none or the name is ambiguous."""
        path = normal_path(location)
        if path not in self._files:
            # Browsers and `curl -F` send a file's name without its folder.
            path = posixpath.basename(path)
            if path not in self._files or self._names[path] > 1 or self._has_folders:
                return None
        self.read.add(path)
        return self._folder / self._files[path]

    @functools.cached_property
    def _has_folders(self) -> bool:
        return any("/" in sent for sent in self._files)


def read_source(
    folder: Path, model_file: str, files: Mapping[str, str], max_graph_bytes: int, max_tensor_bytes: int
) -> tuple[onnx.ModelProto, list[str]]:
    """Return the uploaded model with its weights referenced from `folder`, and which of `files` it reads.

    Raises `ModelError` if it is damaged, already compiled, lacks a weight file, or would expand past a limit.
    """
    graph = read_graph(folder / model_file, max_graph_bytes=max_graph_bytes)
    model = graph.skeleton
    if compiled := context_nodes(model):
        providers = sorted({attributes.text(node, "source") or "an unnamed provider" for node in compiled})
        raise ModelError(
            "already_compiled",
            f"The model is already compiled for {', '.join(providers)}. Send the model that it was made from.",
        )
    if not model.opset_import:
        raise ModelError("invalid_model", "The model names no operator set: it may be cut short.")
    model.ClearField("training_info")
    weights = UploadedWeights(folder, files, model)
    require_bounded_weights(model, _unstored_bytes(model, weights), max_tensor_bytes)
    reference_in_place(graph, folder, weights)
    require_bounded_graph(model, max_graph_bytes)
    _densify(model, folder)
    return model, sorted(weights.read)


def drop_documentation(model: onnx.ModelProto) -> int:
    """Drop doc strings, the producer, and all metadata but the model's own. Returns the bytes saved.

    onnx-ir's pass for this leaves what values, tensors and attributes carry.
    """
    before = model.ByteSize()
    for field in ("doc_string", "producer_name", "producer_version"):
        model.ClearField(field)
    graphs, nodes = list(all_graphs(model)), list(all_nodes(model))
    values = [value for graph in graphs for value in (*graph.input, *graph.output, *graph.value_info)]
    for part in itertools.chain(graphs, nodes, values, all_tensors(model), model.functions):
        part.ClearField("doc_string")
        part.ClearField("metadata_props")
    for node in nodes:
        for attribute in node.attribute:
            attribute.ClearField("doc_string")
    return before - model.ByteSize()


def _unstored_bytes(model: onnx.ModelProto, find_file: tensors.FindFile) -> int:
    """Return by how much the external tensors together are larger than their files."""
    spans = [tensors.external_payload(each, find_file) for each in all_tensors(model) if tensors.is_external(each)]
    return max(sum(span.size for span in spans) - sum(path.stat().st_size for path in {s.path for s in spans}), 0)


def reference_in_place(graph: ContextGraph, folder: Path, find_file: tensors.FindFile) -> None:
    """Empty `graph` of payloads: large weights become external data in `folder`, the rest is held inline.

    Only a tensor's size and use decide which, so equal models come out equal however they were saved.
    """
    model = graph.skeleton
    weights = [(tensor.name, tensor) for each in all_graphs(model) for tensor in each.initializer]
    for node in all_nodes(model):
        for attribute in node.attribute:
            payload = graph.detach(attribute.s)
            if payload:
                attribute.s = payload.read()
            if node.op_type == "Constant" and attribute.HasField("t"):
                weights += [(name, attribute.t) for name in node.output]
    # Shape inference reads no external data. Of what it reads, only the sizes of a split can be long.
    splits = {name for node in all_nodes(model) if node.op_type.startswith("Split") for name in node.input[1:]}
    # The runtimes read external data for weights only, not for other operators' attributes.
    may_be_external = {id(t) for name, t in weights if name not in splits or tensors.byte_size(t) > _MAX_SPLIT_BYTES}
    # ONNX's checker refuses a file with several hard links, as a stored source has. It sees only nested tensors.
    outermost = [*model.graph.initializer, *(attribute.t for node in model.graph.node for attribute in node.attribute)]
    may_stay = {id(tensor) for tensor in outermost}
    for tensor in all_tensors(model):
        if tensor.data_type == TensorProto.STRING:
            continue
        size = tensors.byte_size(tensor)
        if tensors.is_external(tensor):
            values: Payload | Iterable[bytes] = tensors.external_payload(tensor, find_file)
        else:
            values = tensors.raw_values(tensor, graph.detach(tensor.raw_data))
        if size > LARGE_BYTES and id(tensor) in may_be_external:
            if isinstance(values, Payload) and id(tensor) not in may_stay and values.path.name != _CONVERTED_FILE:
                values = values.chunks()
            span = values if isinstance(values, Payload) else _spill(folder, values)
            tensors.point_at(tensor, span.path.name, span.offset, span.size)
            found = span.size
        else:
            raw = values.read() if isinstance(values, Payload) else b"".join(values)
            tensors.hold_inline(tensor, raw)
            found = len(raw)
        if found != size:
            raise ModelError(
                "invalid_weights",
                f"Tensor {tensor.name!r} holds {found:,} bytes, but its type and shape need {size:,}. "
                "Export the model again.",
            )


def _spill(folder: Path, chunks: Iterable[bytes]) -> Payload:
    with (folder / _CONVERTED_FILE).open("ab") as file:
        file.write(bytes(-file.tell() % _CONVERTED_ALIGNMENT))
        offset = file.tell()
        file.writelines(chunks)
    return Payload(folder / _CONVERTED_FILE, offset)


def _densify(model: onnx.ModelProto, folder: Path) -> None:
    """Expand sparse constants, which neither onnx-ir nor the compilers take."""
    for graph in all_graphs(model):
        graph.initializer.extend(_dense(sparse, folder) for sparse in graph.sparse_initializer)
        graph.ClearField("sparse_initializer")
    for node in all_nodes(model):
        if node.op_type == "Constant" and (sparse := attributes.find(node, "sparse_value")):
            sparse.CopyFrom(helper.make_attribute("value", _dense(sparse.sparse_tensor, folder)))


def _dense(sparse: onnx.SparseTensorProto, folder: Path) -> TensorProto:
    tensor = TensorProto(name=sparse.values.name, data_type=sparse.values.data_type, dims=sparse.dims)
    size = tensors.byte_size(tensor)
    try:
        values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
        if indices.ndim == 2:
            indices = np.ravel_multi_index(tuple(indices.T), tuple(sparse.dims))
        if size <= LARGE_BYTES:
            dense = np.zeros(math.prod(sparse.dims), values.dtype)
            dense[indices] = values
            tensors.hold_inline(tensor, dense.tobytes())
        else:
            span = _spill(folder, [])
            with span.path.open("r+b") as file:  # a mapping that meets a full disk would end the process
                os.posix_fallocate(file.fileno(), span.offset, size)
            np.memmap(span.path, values.dtype, "r+", span.offset, math.prod(sparse.dims))[indices] = values
            tensors.point_at(tensor, span.path.name, span.offset, size)
    except (ValueError, IndexError) as error:
        raise ModelError("invalid_weights", f"Sparse tensor {tensor.name!r} is damaged: {error}.") from None
    return tensor
