"""Write the named models and their inputs into the cache. It runs in the exporters' environment."""

import shutil
import sys

import numpy as np

from benchmarks.real_models.catalog import SETS

models = {model.name: model for members in SETS.values() for model in members}
for model in (models[name] for name in sys.argv[1:]):
    folder, feeds = model.path.parent, model.make_feeds()
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for number, feed in enumerate(feeds, 1):
        np.savez(folder / f"inputs{number if number > 1 else ''}.npz", **feed)
    # The model appears last and whole, so that it marks a finished folder.
    model.source.write(folder / "partial.onnx", feeds[0])
    (folder / "partial.onnx").replace(model.path)
