"""Generate with the stock onnxruntime-genai: from a source, and from its compiled folder by the manual's recipe."""

import json
import os
import sys
from pathlib import Path

import onnxruntime_genai as og


def observed(model, case):
    tokenizer, parameters = og.Tokenizer(model), og.GeneratorParams(model)
    prompt = tokenizer.encode(case["input"])
    parameters.set_search_options(max_length=len(prompt) + case["count"])
    generator = og.Generator(model, parameters)
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    tokens = generator.get_sequence(0)[len(prompt) :]
    return {"values": tokens.tolist(), "text": tokenizer.decode(tokens), "providers": [model.device_type]}


recipe, seen = {}, []
for case in json.loads(Path(sys.argv[1]).read_text())["cases"]:
    os.chdir(case["folder"])
    if not seen:  # a plugin is registered only once
        exec(case["recipe"], recipe)
    compiled = recipe.pop("model", None) or og.Model("out")
    seen.append({"source": observed(og.Model(case["source"]), case), "compiled": observed(compiled, case)})
Path(sys.argv[2]).write_text(json.dumps(seen))
