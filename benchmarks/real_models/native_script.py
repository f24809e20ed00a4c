"""Run an artifact's partitions in `openvino` itself, and the nodes between on the CPU provider: `MODEL VALUES`."""

import functools
import itertools
import pickle
import struct
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import bson
import numpy as np
import onnx
import onnxruntime as ort
import openvino as ov
from onnx import helper

path, values_file = map(Path, sys.argv[1:])
model = onnx.load(path)
weights = {tensor.name: tensor for tensor in model.graph.initializer}


@functools.cache
def partition(name: bytes) -> Any:
    (container,) = path.parent.glob("*.bin")
    with container.open("rb") as file:
        table_offset, table_size = struct.unpack_from("<2Q", file.read(40), 24)
        file.seek(table_offset)
        entry = bson.decode(file.read(table_size))["blob_metadata_map"][name.decode()]
        file.seek(entry["data_offset"])
        return ov.Core().import_model(file.read(entry["size"]), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})


def run_partition(node: onnx.NodeProto, values: dict[str, Any]) -> dict[str, Any]:
    compiled = partition(helper.get_node_attr_value(node, "partition_name"))
    arrays = {name: values[name] for port in compiled.inputs for name in port.names & set(node.input)}
    # ONNX Runtime gives int64 as C's `long long`, a NumPy type that OpenVINO does not know.
    results = compiled({name: array.view(array.dtype.str) for name, array in arrays.items()})
    return {name: results[name] for name in node.output}


def names_read(nodes: Iterable[onnx.NodeProto]) -> set[str]:
    """A branch or a loop's body may read any name around it."""
    names: set[str] = set()
    for node in nodes:
        names.update(node.input)
        for attribute in node.attribute:
            names.update(names_read(attribute.g.node), (output.name for output in attribute.g.output))
    return names


def declared(name: str, value: Any) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        return helper.make_tensor_sequence_value_info(name, helper.np_dtype_to_tensor_dtype(value[0].dtype), None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)


def run_on_cpu(nodes: list[onnx.NodeProto], values: dict[str, Any]) -> dict[str, Any]:
    read, written = names_read(nodes), [name for node in nodes for name in node.output if name]
    feed = {name: values[name] for name in read & values.keys() - weights.keys()}
    inputs, outputs = [declared(*item) for item in feed.items()], [onnx.ValueInfoProto(name=name) for name in written]
    graph = helper.make_graph(nodes, "between", inputs, outputs, [weights[name] for name in read & weights.keys()])
    piece = helper.make_model(
        graph, ir_version=max(model.ir_version, 4), opset_imports=model.opset_import, functions=model.functions
    )
    session = ort.InferenceSession(piece.SerializeToString(), providers=["CPUExecutionProvider"])
    return dict(zip(written, session.run(written, feed), strict=True))


def run(feed: dict[str, Any]) -> list[Any]:
    values = {name: onnx.numpy_helper.to_array(tensor) for name, tensor in weights.items()} | feed
    for is_compiled, nodes in itertools.groupby(model.graph.node, lambda node: node.op_type == "EPContext"):
        if is_compiled:
            for node in nodes:
                values |= run_partition(node, values)
        else:
            values |= run_on_cpu(list(nodes), values)
    return [np.array(values[output.name]) for output in model.graph.output]


values_file.write_bytes(pickle.dumps([run(feed) for feed in pickle.loads(values_file.read_bytes())]))
