"""Chains of MatMul layers of any size, written one layer at a time."""

import tarfile
from pathlib import Path
from typing import Literal

import numpy as np
import onnx
from onnx import TensorProto, helper

WIDTH = 2048
LAYER_BYTES = WIDTH * WIDTH * 4

Storage = Literal["inline", "constant", "float_data", "external"]


def write_model(folder: Path, size: int, storage: Storage = "inline", seed: int = 0) -> Path:
    """Writes `model.onnx` with about `size` bytes of weights. Returns what to upload: the model, or a tar."""
    folder.mkdir(parents=True, exist_ok=True)
    layers, random = size // LAYER_BYTES, np.random.default_rng(seed)
    names = ["x", *(f"h{n}" for n in range(1, layers)), "y"]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, WIDTH]) for name in "xy")
    frame = helper.make_model(helper.make_graph([], "chain", [x], [y]), opset_imports=[helper.make_opsetid("", 18)])
    frame.ir_version = 10
    model, weights = folder / "model.onnx", folder / "weights.bin"
    # Protobuf merges messages that follow one another, so each layer can be appended as a model of its own.
    with model.open("wb") as file:
        file.write(frame.SerializeToString())
        for n in range(layers):
            values = ((random.random(WIDTH * WIDTH, np.float32) - 0.5) * np.float32((12 / WIDTH) ** 0.5)).tobytes()
            graph = onnx.GraphProto()
            tensor = _tensor(f"w{n}", values, storage, weights)
            if storage == "constant":
                graph.node.append(helper.make_node("Constant", [], [tensor.name], value=tensor))
            else:
                graph.initializer.append(tensor)
            graph.node.append(helper.make_node("MatMul", [names[n], tensor.name], [names[n + 1]]))
            file.write(onnx.ModelProto(graph=graph).SerializeToString())
    if storage != "external":
        return model
    with tarfile.open(folder / "model.tar", "w") as archive:
        for path in (model, weights):
            archive.add(path, path.name)
    return folder / "model.tar"


def _tensor(name: str, values: bytes, storage: Storage, weights: Path) -> TensorProto:
    tensor = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=[WIDTH, WIDTH])
    if storage == "external":
        with weights.open("ab") as file:
            for key, value in (("location", weights.name), ("offset", file.tell()), ("length", len(values))):
                tensor.external_data.add(key=key, value=str(value))
            file.write(values)
        tensor.data_location = TensorProto.EXTERNAL
    elif storage == "float_data":
        # Packed floats are laid out as raw_data is, so only the tag differs.
        raw = TensorProto(raw_data=values).SerializeToString()
        tensor.MergeFromString(bytes([TensorProto.FLOAT_DATA_FIELD_NUMBER << 3 | 2]) + raw[1:])
    else:
        tensor.raw_data = values
    return tensor
