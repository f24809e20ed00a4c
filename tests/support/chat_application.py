"""Chat with the stock onnxruntime-genai, from sources and from their compiled folders: REQUEST ANSWER.

The source chooses each token of a reply, and both are given it, so that their scores can be compared all the way.
"""

import importlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime_genai as og

END = 2


def exact(source, folder):
    """A copy whose 4-bit layers do not round their inputs to 8 bits, which would make it the noisier side."""
    for path in Path(source).iterdir():
        shutil.copy(path, folder)
    model = onnx.load(Path(folder, "model.onnx"), load_external_data=False)
    for attribute in (each for node in model.graph.node for each in node.attribute if each.name == "accuracy_level"):
        attribute.i = 0
    Path(folder, "model.onnx").write_bytes(model.SerializeToString())
    return og.Model(folder)


def exchanges(models, turns, steps):
    generators = [og.Generator(model, og.GeneratorParams(model)) for model in models]
    for turn in turns:
        turn = og.Tokenizer(models[0]).encode(turn) if isinstance(turn, str) else turn
        for generator in generators:
            generator.append_tokens(turn)
        for step in range(steps + 1):
            wanted, found = (generator.get_logits().ravel().astype(float) for generator in generators)
            error = np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
            yield {"error": error, "source": int(wanted.argmax()), "compiled": int(found.argmax())}
            wanted[END] = wanted.min()  # the source would lose count of its tokens if a reply went on after it
            for generator in generators if step < steps else ():
                generator.set_logits(wanted.astype(np.float32).reshape(1, 1, -1))
                generator.generate_next_token()


request = json.loads(Path(sys.argv[1]).read_text())
og.register_execution_provider_library(
    request["provider"], importlib.import_module(request["plugin"]).get_library_path()
)
seen = []
for case in request["cases"]:
    with tempfile.TemporaryDirectory() as scratch:
        both = exact(case["source"], scratch), og.Model(case["compiled"])
        seen.append([list(exchanges(both, turns, case["steps"])) for turns in case["chats"]])
        del both
Path(sys.argv[2]).write_text(json.dumps(seen))
