"""Write the named models and their inputs into the cache. It runs in the exporters' environment."""

import sys

import numpy as np

from benchmarks.quantising.catalog import CALIBRATION, MODELS

for model in (each for each in MODELS if each.name in sys.argv[1:]):
    feeds = model.make_feeds()
    for number, feed in enumerate(feeds):
        folder = model.folder / ("calibration" if number < CALIBRATION else "unseen")
        folder.mkdir(parents=True, exist_ok=True)
        np.savez(folder / f"{number:03}.npz", **feed)
    # The model appears last and whole, so that it marks a finished folder.
    model.source.write(model.folder / "partial.onnx", feeds[0])
    (model.folder / "partial.onnx").replace(model.folder / "model.onnx")
