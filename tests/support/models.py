"""Small models with weights that no other test has."""

import hashlib
import io
import itertools
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node as node

WIDTH = 48  # a square float matrix of this width is above the size at which tensors stay on disk
_seeds = itertools.count(1)


def seed_for(test):
    """So that a test's weights do not depend on which tests ran before it."""
    global _seeds
    _seeds = itertools.count(int.from_bytes(hashlib.sha256(test.encode()).digest()))


def array(*shape):
    return (np.random.default_rng(next(_seeds)).standard_normal(shape) / shape[0] ** 0.5).astype(np.float32)


def weight(name, *shape):
    return numpy_helper.from_array(array(*(shape or (WIDTH, WIDTH))), name)


def constant(name, values, dtype=np.int64):
    return numpy_helper.from_array(np.array(values, dtype), name)


def value(name, shape=("batch", WIDTH), kind=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, kind, shape)


def model(nodes, weights=(), inputs=None, outputs=None, domains=(), opset=18, **fields):
    graph = helper.make_graph(nodes, "graph", inputs or [value("x")], outputs or [value("y")], weights)
    opsets = [helper.make_opsetid("", opset), *(helper.make_opsetid(domain, 1) for domain in domains)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10, **fields)


def unrepeatable():
    """Return a model whose output no proof can compare, as its Dropout is switched on."""
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Dropout", ["h", "half", "on"], ["y"])]
    return model(nodes, [weight("w"), constant("half", 0.5, np.float32), constant("on", True, bool)])


def dense(layers=1, width=WIDTH, batch="batch", activation="Tanh"):
    names = ["x", *(f"h{n}" for n in range(1, layers)), "y"]
    nodes = []
    for n, (before, after) in enumerate(itertools.pairwise(names)):
        nodes += [node("MatMul", [before, f"w{n}"], [f"m{n}"]), node(activation, [f"m{n}"], [after])]
    weights = [weight(f"w{n}", width, width) for n in range(layers)]
    return model(nodes, weights, [value("x", (batch, width))], [value("y", (batch, width))])


def with_cpu_only_operator(batch="batch"):
    """No compiler here has LinearRegressor, so this is two partitions around one node."""
    regressor = {"domain": "ai.onnx.ml", "targets": WIDTH, "coefficients": array(WIDTH, WIDTH).ravel().tolist()}
    nodes = [
        node("MatMul", ["x", "a"], ["before"]),
        node("LinearRegressor", ["before"], ["after"], intercepts=[0.5] * WIDTH, **regressor),
        node("MatMul", ["after", "b"], ["y"]),
    ]
    shape = (batch, WIDTH)
    return model(nodes, [weight("a"), weight("b")], [value("x", shape)], [value("y", shape)], ["ai.onnx.ml"])


def plain_rms_norm():
    nodes = [
        node("Pow", ["x", "two"], ["square"]),
        node("ReduceMean", ["square", "axes"], ["mean"]),
        node("Add", ["mean", "epsilon"], ["sum"]),
        node("Sqrt", ["sum"], ["root"]),
        node("Div", ["x", "root"], ["y"]),
    ]
    constants = [constant("axes", [-1]), constant("two", 2, "f4"), constant("epsilon", 1e-5, "f4")]
    return model(nodes, constants)


def with_two_branches():
    """With Tanh on the CPU, one output needs the only partition, and the other nothing of it."""
    nodes = [node("MatMul", ["x", "w"], ["m"]), node("Tanh", ["m"], ["y"]), node("Tanh", ["other"], ["z"])]
    return model(nodes, [weight("w")], [value("x"), value("other")], [value("y"), value("z")])


def small_variances(layers=1):
    """OpenVINO's Softplus gives 0 far below zero, where no generated input goes."""
    nodes = [node("Add", ["x", "bias"], ["h0"])]
    for n in range(layers):
        nodes += [node("Softplus", [f"h{n}"], [f"s{n}"], name=f"soft{n}"), node("Log", [f"s{n}"], [f"h{n + 1}"])]
    return model(nodes, [weight("bias", WIDTH)], outputs=[value(f"h{layers}")])


FAR_BELOW_ZERO = {"x": np.linspace(-40, 3, 2 * WIDTH, dtype=np.float32).reshape(2, WIDTH)}


def attention(head=32, **attributes):
    """One layer of a chat model: 4 heads on 2 cached ones, whose size the inputs leave free."""
    how = {"domain": "com.microsoft", "num_heads": 4, "kv_num_heads": 2, "do_rotary": 1} | attributes
    tables = ["cos", "sin"] if how["do_rotary"] else []
    nodes = [
        node("MatMul", ["x", "w"], ["packed"]),
        node("Cast", ["attention_mask"], ["seen"], to=TensorProto.INT32),
        node("ReduceSum", ["seen", "columns"], ["lengths"], keepdims=0),
        node("Sub", ["lengths", "one"], ["last"]),
        node("Shape", ["seen"], ["width"], start=1),
        node("Cast", ["width"], ["total"], to=TensorProto.INT32),
        node(
            "GroupQueryAttention",
            ["packed", "", "", "past_key", "past_value", "last", "total", *tables],
            ["y", "key", "value"],
            **how,
        ),
    ]
    constants = [weight("w", WIDTH, 8 * head), constant("columns", [1]), constant("one", 1, np.int32)]
    constants += [constant(name, 8 * array(64, head // 2), np.float32) for name in tables]
    inputs = [value("x", ("batch", "new", WIDTH)), value("attention_mask", ("batch", "all"), TensorProto.INT64)]
    inputs += [value(f"past_{name}", ("batch", 2, "cached", "head")) for name in ("key", "value")]
    outputs = [value("y", ("batch", "new", 4 * head)), *(value(n, ("batch", 2, "all", head)) for n in ("key", "value"))]
    source = model(nodes, constants, inputs, outputs, ["com.microsoft"], opset=21)
    source.graph.value_info.append(value("packed", ("batch", "new", 8 * head)))
    return source


def attention_feed(past, new, lengths):
    mask = np.arange(past + new) < np.array(lengths)[:, None]
    caches = {f"past_{name}": array(len(lengths), 2, past, 32) for name in ("key", "value")}
    return {"x": array(len(lengths), new, WIDTH), "attention_mask": mask.astype(np.int64), **caches}


def feed(batch=2, width=WIDTH):
    return {"x": np.random.default_rng(0).standard_normal((batch, width)).astype(np.float32)}


def split(source, location="weights.bin"):
    """The model's bytes with its initializers in another file, and that file's bytes."""
    copy, data = onnx.ModelProto.FromString(source.SerializeToString()), b""
    for tensor in copy.graph.initializer:
        tensor.external_data.add(key="location", value=location)
        tensor.external_data.add(key="offset", value=str(len(data)))
        tensor.data_location = TensorProto.EXTERNAL
        data += tensor.raw_data
        tensor.ClearField("raw_data")
    return copy.SerializeToString(), data


def saved(source, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(source if isinstance(source, bytes) else source.SerializeToString())
    return path


def tar(files, mode="w"):
    """A value may be a TarInfo, for an entry that is no file."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, data in files.items():
            entry = data if isinstance(data, tarfile.TarInfo) else tarfile.TarInfo()
            entry.name, entry.size = name, 0 if entry is data else len(data)
            archive.addfile(entry, io.BytesIO(b"" if entry is data else data))
    return buffer.getvalue()


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def npz(**arrays):
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def from_hub(repository, file):
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return Path(hf_hub_download(repository, file))
    except LocalEntryNotFoundError:
        pytest.skip(f"needs {repository} from the Hugging Face Hub, which cannot be reached")


def minilm(file="model.onnx"):
    return from_hub("Xenova/all-MiniLM-L6-v2", f"onnx/{file}")


def tokens(length):
    ids = np.random.default_rng(0).integers(1000, 20000, (1, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
