"""Generate by the manual's recipe for an NPU, and by running the source afresh on all the tokens so far."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort
from tokenizers import Tokenizer


def without_cache(session, tokens, count):
    inputs = [each for each in session.get_inputs() if each.name.startswith("past")]
    empty = {each.name: np.zeros((1, each.shape[1], 0, each.shape[3]), np.float32) for each in inputs}
    for _ in range(count):
        feed = {"input_ids": [tokens], "attention_mask": [[1] * len(tokens)], "position_ids": [range(len(tokens))]}
        [logits] = session.run(["logits"], empty | {name: np.array(value) for name, value in feed.items()})
        tokens = [*tokens, int(logits[0, -1].argmax())]
    return tokens[-count:]


def observed(tokens, sessions):
    providers = [session.get_providers()[0] for session in sessions]
    return {"values": tokens, "text": tokenizer.decode(tokens), "providers": providers}


[case], recipe = json.loads(Path(sys.argv[1]).read_text())["cases"], {}
os.chdir(case["folder"])
exec(case["recipe"], recipe)
tokenizer = Tokenizer.from_file("out/tokenizer.json")
prompt, source = tokenizer.encode(case["input"]).ids, ort.InferenceSession(Path(case["source"], "model.onnx"))
seen = {
    "source": observed(without_cache(source, prompt, case["count"]), [source]),
    "compiled": observed(recipe["generate"](*recipe["graphs"], prompt, case["count"]), recipe["graphs"]),
}
Path(sys.argv[2]).write_text(json.dumps([seen]))
