"""Calibration data for `models.dense`."""

import types

import numpy as np

from epcache_client import Client

from . import models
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
