"""The smallest model that shows whether a target works."""

import secrets

import numpy as np
from onnx import TensorProto, helper, numpy_helper


def tiny_model(*, quantised: bool) -> bytes:
    """Return a serialised model of one `MatMul`, which differs from every earlier one."""
    levels = np.random.default_rng(0).integers(96, 160, (16, 16), np.uint8)
    constants = {"w": (levels.astype(np.float32) - 128) / 32}
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    if quantised:
        constants = {"levels": levels, "scale": np.array(1 / 32, np.float32), "zero": np.array(128, np.uint8)}
        constants["wide"] = np.array(1 / 8, np.float32)
        nodes = [
            helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["xq"]),
            helper.make_node("DequantizeLinear", ["xq", "scale", "zero"], ["xf"]),
            helper.make_node("DequantizeLinear", ["levels", "scale", "zero"], ["w"]),
            helper.make_node("MatMul", ["xf", "w"], ["product"]),
            helper.make_node("QuantizeLinear", ["product", "wide", "zero"], ["yq"]),
            helper.make_node("DequantizeLinear", ["yq", "wide", "zero"], ["y"]),
        ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 16]) for name in "xy")
    weights = [numpy_helper.from_array(values, name) for name, values in constants.items()]
    graph = helper.make_graph(nodes, "tiny", [x], [y], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    model.metadata_props.add(key="run", value=secrets.token_hex(8))  # so that each run has an artifact of its own
    return model.SerializeToString()
