"""Describe a model, compiled or not, from its graph alone."""

import os
from collections import Counter
from pathlib import Path
from typing import TypedDict

import onnx

from ep_context import attributes
from ep_context.forms import BLOB, is_embedded
from ep_context.graph import ContextGraph
from ep_context.reader import read_graph
from ep_context.signature import describe_type, true_inputs
from ep_context.walk import all_nodes, context_nodes, is_context, operator_name
from epcache_base.paths import file_beside

COMPATIBILITY_PREFIX = "ep_compatibility_info."


class ContextNodeInfo(TypedDict):
    name: str
    partition: str
    provider: str
    sdk_version: str
    embedded: bool
    blob_file: str | None
    blob_size: int | None


class ModelInfo(TypedDict):
    inputs: dict[str, str]
    outputs: dict[str, str]
    context_nodes: list[ContextNodeInfo]
    other_nodes: dict[str, int]
    compatibility: dict[str, str]
    metadata: dict[str, str]


def inspect_model(path: str | os.PathLike[str]) -> ModelInfo:
    """Return a JSON-ready description of the model at `path`. No blob or large tensor is read.

    `compatibility` maps each execution provider to the string by which it decides whether it can load the blob. A
    node's `blob_size` is None if another node carries its blob, or its file is missing.
    """
    graph = read_graph(path)
    model = graph.skeleton
    metadata = {_text(entry.key): _text(entry.value) for entry in model.metadata_props}
    return {
        "inputs": {_text(value.name): describe_type(value.type) for value in true_inputs(model.graph)},
        "outputs": {_text(value.name): describe_type(value.type) for value in model.graph.output},
        "context_nodes": [_describe(node, graph, Path(path)) for node in context_nodes(model)],
        "other_nodes": dict(Counter(_text(operator_name(n)) for n in all_nodes(model) if not is_context(n))),
        "compatibility": {
            key.removeprefix(COMPATIBILITY_PREFIX): value
            for key, value in metadata.items()
            if key.startswith(COMPATIBILITY_PREFIX)
        },
        "metadata": {key: value for key, value in metadata.items() if not key.startswith(COMPATIBILITY_PREFIX)},
    }


def _describe(node: onnx.NodeProto, graph: ContextGraph, model: Path) -> ContextNodeInfo:
    location = None if is_embedded(node) else attributes.text(node, BLOB) or None
    if location is None:
        size = graph.size_of(attributes.raw(node, BLOB)) or None
    else:
        file = file_beside(model, location)
        size = file.stat().st_size if file else None
    return {
        "name": _text(node.name),
        "partition": attributes.text(node, "partition_name"),
        "provider": attributes.text(node, "source"),
        "sdk_version": attributes.text(node, "ep_sdk_version"),
        "embedded": is_embedded(node),
        "blob_file": location,
        "blob_size": size,
    }


def _text(value: str | bytes) -> str:
    """Return a string field as text. Protobuf hands back bytes for a string field that is not UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="replace")
