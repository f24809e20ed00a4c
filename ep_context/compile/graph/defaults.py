"""Carry an input's default from the source to the artifact.

In a prepared model the default is not an initializer, which every step would take for a constant. It is a note on the
input, so it is in the model's digest, and no piece that is cut from the model has it.

A plugin may refuse to bind a partition's input to an initializer, even one that can be fed. So partitions are compiled
for a value of another name, and in the artifact a relay hands them the input: a `Reshape` that changes nothing, since
the runtime would remove an `Identity`.
"""

import base64

import onnx
from onnx import helper

from ep_context.compile.graph.names import rename_inputs

_NOTE = "epcache.default"
_RELAYED = "/epcache.relayed"
_RELAYED_SHAPE = f"{_RELAYED}/shape"


def note_default(value: onnx.ValueInfoProto, default: onnx.TensorProto) -> None:
    """Note the default on an input. The tensor must hold its values itself."""
    value.metadata_props.add(key=_NOTE, value=base64.b64encode(default.SerializeToString(deterministic=True)).decode())


def default_of(value: onnx.ValueInfoProto) -> onnx.TensorProto | None:
    """Return the default of a prepared model's input; None if it must be fed."""
    notes = (entry.value for entry in value.metadata_props if entry.key == _NOTE)
    return next((onnx.TensorProto.FromString(base64.b64decode(note)) for note in notes), None)


def rename_optional_inputs(graph: onnx.GraphProto) -> None:
    """Before a compile, give each input that has a default the name of its relay's result."""
    names = {value.name: value.name + _RELAYED for value in graph.input if default_of(value) is not None}
    if not names:
        return
    for value in graph.input:
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        rename_inputs(node, names)


def restore_optional_inputs(graph: onnx.GraphProto) -> None:
    """Give each input that was renamed its own name, its default and a relay, so that it can be fed or left out."""
    for value in graph.input:
        if not value.name.endswith(_RELAYED) or (default := default_of(value)) is None:
            continue
        name, relayed, shape = default.name, value.name, default.name + _RELAYED_SHAPE
        graph.value_info.append(helper.make_value_info(relayed, value.type))
        graph.node.insert(0, helper.make_node("Shape", [name], [shape]))
        graph.node.insert(1, helper.make_node("Reshape", [name, shape], [relayed]))
        graph.initializer.append(default)
        value.name = name
        value.ClearField("metadata_props")


def is_relay(node: onnx.NodeProto) -> bool:
    """Return whether an artifact's node only hands an input on, and so is none of the model's own."""
    return any(name.endswith((_RELAYED, _RELAYED_SHAPE)) for name in node.output)


def remove_defaults(graph: onnx.GraphProto) -> list[onnx.TensorProto]:
    """Take out the initializers that are inputs too, and return them."""
    inputs = {value.name for value in graph.input}
    positions = [position for position, tensor in enumerate(graph.initializer) if tensor.name in inputs]
    return [graph.initializer.pop(position) for position in reversed(positions)]
