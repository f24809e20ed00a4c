"""Calibration data for `models.dense`."""

import types

import numpy as np
from onnx import TensorProto

from epcache_client import Client

from . import models
from .models import WIDTH, constant, node, value, weight
from .servers import AVX2

QUANTISED = {"target": AVX2, "quantize": "w8a16"}
WIDE = 128  # so that even in 8 bits, the weights have a file of their own


def inputs(count=12, prefix="", seed=None, width=models.WIDTH):
    """The bytes of distinct .npz files, by name."""
    random = np.random.default_rng(seed)
    shape = (1, width)
    return {f"{prefix}patient-{n}.npz": models.npz(x=random.normal(size=shape).astype("f4")) for n in range(count)}


def written(files, folder):
    for path, content in files.items():
        models.saved(content, folder / path)
    return folder


def quantised_on(server, root):
    """A model with its data inside its folder, and in an archive, from which the server has quantised it."""
    folder, data = root / "model", inputs(width=WIDE)
    model = models.saved(models.dense(width=WIDE), folder / "m.onnx")
    archive = models.saved(models.zipped(data), root / "data.zip")
    place = written(data | {"labels.csv": b"patient-0,ill"}, folder / "data")
    with Client(server.url) as client:
        result = client.compile(model, calibration=archive, **QUANTISED)
    return types.SimpleNamespace(model=model, data=data, archive=archive, place=place, result=result)


def encoder(lowest=-3.4e38):
    """A layer of a text encoder, as exporters spell it: a table, positions, a mask, attention, a Gelu and norms."""
    nodes = [node("Gather", ["table", "ids"], ["words"]), node("Shape", ["ids"], ["length"], start=1)]
    nodes += [node("Slice", ["places", "start", "length"], ["at"]), node("Add", ["words", "at"], ["sum"])]
    nodes += [node("LayerNormalization", ["sum", "gamma", "beta"], ["h"])]
    nodes += [node("MatMul", ["h", name], [f"h{name}"]) for name in "qkv"]
    nodes += [node("Transpose", ["hk"], ["keys"], perm=[0, 2, 1]), node("MatMul", ["hq", "keys"], ["products"])]
    nodes += [node("Mul", ["products", "eighth"], ["scores"]), node("Unsqueeze", ["mask", "axis"], ["row"])]
    nodes += [node("Cast", ["row"], ["is_real"], to=TensorProto.BOOL)]
    nodes += [node("Where", ["is_real", "zero", "lowest"], ["penalty"]), node("Add", ["scores", "penalty"], ["masked"])]
    nodes += [node("Softmax", ["masked"], ["shares"]), node("MatMul", ["shares", "hv"], ["mixed"])]
    nodes += [node("MatMul", ["mixed", "w"], ["m"]), node("Add", ["m", "bias"], ["u"])]
    nodes += [node("Div", ["u", "root"], ["d"]), node("Erf", ["d"], ["e"]), node("Add", ["e", "one"], ["p"])]
    nodes += [node("Mul", ["u", "p"], ["twice"]), node("Mul", ["twice", "half"], ["y"])]
    scalars = {"eighth": 0.125, "zero": 0, "lowest": lowest, "root": 2**0.5, "one": 1, "half": 0.5}
    weights = [constant(name, number, np.float32) for name, number in scalars.items()]
    weights += [weight("table", 100, WIDTH), weight("places", 32, WIDTH), *map(weight, "qkvw")]
    weights += [constant("gamma", 1 + models.array(WIDTH), np.float32), weight("beta", WIDTH), weight("bias", WIDTH)]
    weights += [constant("start", [0]), constant("axis", [1])]
    fed = [value(name, ("batch", "length"), TensorProto.INT64) for name in ("ids", "mask")]
    return models.model(nodes, weights, fed, [value("y", ("batch", "length", WIDTH))], opset=17)


def sentence(random, padded=True):
    """Of any length up to 12."""
    length = random.integers(5, 13)
    real = random.integers(3, length) if padded else length
    return {"ids": random.integers(1, 100, (1, length)), "mask": (np.arange(length)[None] < real).astype(np.int64)}
