"""The two forms of an EPContext model: blob beside the `.onnx` (separate), or inside it (embedded)."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Protocol

import onnx

from ep_context import attributes, tensors
from ep_context.graph import ContextGraph
from ep_context.payload import Payload, opened
from ep_context.reader import read_graph
from ep_context.stream import is_placeholder
from ep_context.walk import all_tensors, context_nodes
from epcache_base.files import sha256_of_chunks, temporary_name, write_chunks
from epcache_base.paths import file_beside
from epcache_base.problems import ModelError

BLOB = "ep_cache_context"
DEPENDENCIES_KEY = "external_dependencies"

_DEPENDS_ON_BLOB = "ep_context_binary"
_WEIGHT_ALIGNMENT = 4096


class BlobLayout(Protocol):
    """How a provider looks for a blob that several nodes share."""

    @property
    def names_blob_in_every_node(self) -> bool: ...


def read_embedded(model: Path) -> ContextGraph:
    """Return the embedded form of `model`, as a graph whose payloads point into its files."""
    graph = read_compiled(model)
    find_file = functools.partial(file_beside, model)
    embedded: set[Path] = set()
    for node in context_nodes(graph.skeleton):
        if not is_embedded(node) and attributes.raw(node, BLOB):
            path = _blob_file(node, find_file)
            if path in embedded:
                # One node carries a shared blob; the others find their partition in it by name.
                attributes.remove(node, BLOB)
                attributes.put(node, "main_context", 0)
            else:
                attributes.put(node, BLOB, graph.attach(Payload(path)))
                embedded.add(path)
        attributes.put(node, "embed_mode", 1)
    for tensor in filter(tensors.is_external, all_tensors(graph.skeleton)):
        tensors.hold_inline(tensor, graph.attach(tensors.external_payload(tensor, find_file)))
    _declare_dependencies(graph.skeleton, on_blob=False)
    return graph


def write_separate(
    graph: ContextGraph,
    output: Path,
    find_file: tensors.FindFile,
    layout_for: Callable[[str], BlobLayout],
    *,
    link: bool = False,
    known: Mapping[Path, str] = {},
) -> dict[str, str]:
    """Consume `graph` into `output` and files beside it. Returns each file's SHA-256 by name, model first.

    `layout_for` takes a provider's name. With `link`, a blob that already is a whole file gets a hard link instead of a
    copy, and is not hashed if its digest is `known`.
    """
    written: dict[str, str] = {}

    def store(chunks: Iterable[bytes], suffix: str, same_file: Payload | None = None) -> str:
        with temporary_name(output.parent) as partial:
            if same_file is None:
                digest = write_chunks(partial, chunks)
            else:
                digest = known.get(same_file.path) or sha256_of_chunks(chunks)
                with opened(same_file):
                    partial.hardlink_to(same_file.path)
            name = digest[:32] + suffix
            partial.replace(output.with_name(name))
        written[name] = digest
        return name

    def store_blob(blob: Payload) -> str:
        whole = blob.size == blob.path.stat().st_size
        return store(blob.chunks(), ".bin", blob if link and whole else None)

    store_file = functools.cache(lambda path: store_blob(Payload(path)))
    weights = [
        (tensor, tensors.external_payload(tensor, find_file))
        for tensor in filter(tensors.is_external, all_tensors(graph.skeleton))
    ]
    nodes = context_nodes(graph.skeleton)
    for node in nodes:
        value = attributes.raw(node, BLOB)
        if value and is_embedded(node):
            blob = graph.detach(value)
            attributes.put(node, BLOB, store([value], ".bin") if blob is None else store_blob(blob))
        elif value:
            attributes.put(node, BLOB, store_file(_blob_file(node, find_file)))
        attributes.put(node, "embed_mode", 0)
    _name_shared_blob(nodes, layout_for)
    if weights:
        offsets: list[int] = []
        name = store(_aligned((payload for _, payload in weights), offsets), ".data")
        for (tensor, payload), offset in zip(weights, offsets, strict=True):
            tensors.point_at(tensor, name, offset, payload.size)
    _declare_dependencies(graph.skeleton, on_blob=True)
    return {output.name: graph.into_stream().write_to(output), **written}


def is_embedded(node: onnx.NodeProto) -> bool:
    """Return whether a context node holds its blob, instead of naming a file."""
    return bool(attributes.integer(node, "embed_mode", default=1))


def read_compiled(model: Path) -> ContextGraph:
    """Return the graph of `model`. Raises `not_compiled` if it has no context node."""
    graph = read_graph(model)
    if not context_nodes(graph.skeleton):
        raise ModelError("not_compiled", "The model has no EPContext node. Compile it first: `epcache compile`.")
    return graph


def _blob_file(node: onnx.NodeProto, find_file: tensors.FindFile) -> Path:
    if is_placeholder(attributes.raw(node, BLOB)):
        raise ModelError("invalid_model", f"Node {node.name!r} has embed_mode 0 but holds a blob, not a path.")
    location = attributes.text(node, BLOB)
    path = find_file(location)
    if path is None:
        raise ModelError("missing_blob", f"The blob file {location!r} is missing. Put it beside the model.")
    return path


def _name_shared_blob(nodes: list[onnx.NodeProto], layout_for: Callable[[str], BlobLayout]) -> None:
    """Have every node that shares a blob name its file, where the provider needs that."""
    shared = ""
    for node in nodes:
        if layout_for(attributes.text(node, "source")).names_blob_in_every_node:
            shared = attributes.text(node, BLOB) or shared
            if shared:
                attributes.put(node, BLOB, shared)
                attributes.put(node, "main_context", 1)


def _aligned(payloads: Iterable[Payload], offsets: list[int]) -> Iterator[bytes]:
    """Yield the payloads' bytes, each on a page boundary so that it can be mapped, and fill `offsets`."""
    position = 0
    for payload in payloads:
        padding = -position % _WEIGHT_ALIGNMENT
        yield bytes(padding)
        offsets.append(position + padding)
        yield from payload.chunks()
        position += padding + payload.size


def _declare_dependencies(model: onnx.ModelProto, *, on_blob: bool) -> None:
    for entry in model.metadata_props:
        if entry.key == DEPENDENCIES_KEY and entry.value in ("", _DEPENDS_ON_BLOB):
            entry.value = _DEPENDS_ON_BLOB if on_blob else ""
