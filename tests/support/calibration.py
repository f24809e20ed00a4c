"""Calibration data for `models.dense`."""

import numpy as np

from . import models


def inputs(count=12, prefix="", seed=None):
    """The bytes of distinct .npz files, by name."""
    random = np.random.default_rng(seed)
    shape = (1, models.WIDTH)
    return {f"{prefix}patient-{n}.npz": models.npz(x=random.normal(size=shape).astype("f4")) for n in range(count)}


def written(files, folder):
    for path, content in files.items():
        models.saved(content, folder / path)
    return folder
