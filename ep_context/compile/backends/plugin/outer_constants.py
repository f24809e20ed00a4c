"""ONNX Runtime cannot write a compiled model in which a subgraph reads a constant of the main graph."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx

from ep_context import tensors
from ep_context.compile.graph.names import rename_outer_values
from ep_context.walk import all_graphs, all_nodes, outer_values, values_read
from epcache_base.files import write_chunks

_MAX_INLINE_BYTES = 127
"""ONNX Runtime turns a longer inline tensor into a memory address, which it cannot write back into a subgraph."""


def sink_constants(model: onnx.ModelProto, folder: Path) -> None:
    """Give each subgraph its own copy of the constants that it reads. Large ones are copied on disk."""
    graph, names = model.graph, _unused_names(model)
    constants = {tensor.name: tensor for tensor in graph.initializer}
    # Innermost first, so that no subgraph is left reading a constant of the one around it.
    for body in reversed(list(all_graphs(model))[1:]):
        renamed = {name: next(names) for name in outer_values(body) if name in constants}
        rename_outer_values(body, renamed)
        for old, new in renamed.items():
            copy = body.initializer.add()
            copy.CopyFrom(constants[old])
            copy.name = new
            if tensors.is_external(copy):
                # ONNX's checker refuses a nested tensor's file if it has several hard links, as a stored source has.
                _give_own_file(copy, tensors.external_payload(copy, folder.joinpath).chunks(), folder)
            elif len(copy.raw_data) > _MAX_INLINE_BYTES:
                _give_own_file(copy, [copy.raw_data], folder)
    needed = {name for node in graph.node for name in values_read(node)} | {value.name for value in graph.output}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in needed:
            del graph.initializer[index]


def lift_weights(model: onnx.ModelProto) -> None:
    """Move external tensors out of subgraphs again, since a stored result's files have several hard links too."""
    names = _unused_names(model)
    for body in list(all_graphs(model))[1:]:
        renamed = {}
        for index in reversed(range(len(body.initializer))):
            tensor = body.initializer[index]
            if tensors.is_external(tensor):
                model.graph.initializer.append(tensor)
                renamed[tensor.name] = model.graph.initializer[-1].name = next(names)
                del body.initializer[index]
        rename_outer_values(body, renamed)


def _give_own_file(tensor: onnx.TensorProto, chunks: Iterable[bytes], folder: Path) -> None:
    file = folder / f"{tensor.name}.data"
    file.unlink(missing_ok=True)
    write_chunks(file, chunks)
    tensors.point_at(tensor, file.name, 0, file.stat().st_size)


def _unused_names(model: onnx.ModelProto) -> Iterator[str]:
    taken = {name for node in all_nodes(model) for name in (*node.input, *node.output)}
    for graph in all_graphs(model):
        taken.update(value.name for value in graph.input)
        taken.update(tensor.name for tensor in graph.initializer)
    return itertools.filterfalse(taken.__contains__, map("outer_constant_{}".format, itertools.count()))
