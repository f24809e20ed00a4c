"""Run models in the stock optimum: each source by `from_pretrained`, and its compiled folder by the manual's recipe."""

import json
import os
import sys
import wave
from pathlib import Path

import numpy as np
import transformers


def speech(path):
    with wave.open(path) as file:
        samples, rate = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768, file.getframerate()
    return np.interp(np.arange(0, len(samples), rate / 16000), np.arange(len(samples)), samples)


def observed(model, folder, case):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    if model.config.model_type == "whisper":
        inputs = processor(speech(case["input"]), sampling_rate=16000, return_tensors="pt")
    else:
        inputs = processor(case["input"], return_tensors="pt")
    providers = [part.session.get_providers()[0] for part in getattr(model, "parts", [model])]
    if not hasattr(model, "generate"):
        return {"values": model(**inputs).last_hidden_state.flatten().tolist(), "providers": providers}
    tokens = model.generate(**inputs, max_new_tokens=case["count"], do_sample=False)[0].tolist()
    if not model.config.is_encoder_decoder:
        tokens = tokens[inputs["input_ids"].shape[1] :]
    return {"values": tokens, "text": processor.decode(tokens, skip_special_tokens=True), "providers": providers}


request, seen = json.loads(Path(sys.argv[1]).read_text()), []
for case in request["cases"]:
    os.chdir(case["folder"])
    recipe = {}
    exec(case["recipe"], recipe)
    source = type(recipe["model"]).from_pretrained(case["source"])
    seen.append({"source": observed(source, case["source"], case), "compiled": observed(recipe["model"], "out", case)})
Path(sys.argv[2]).write_text(json.dumps(seen))
