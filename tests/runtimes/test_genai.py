"""A folder from onnxruntime-genai's builder, compiled, generates in the stock package."""

import json
import shutil

from support import runtimes
from support.servers import AVX2, epcache_json

NAME = "smollm2-genai"
# The CPU provider rounds an int4 model's activations to 8 bits. After this prompt, no two tokens are that close.
PROMPT, COUNT = "One, two, three", 7


def as_pipeline(source, folder):
    """A copy whose decoder is the only stage of a pipeline."""
    path = shutil.copytree(source, folder) / "genai_config.json"
    config = json.loads(path.read_text())
    decoder, config["model"]["type"] = config["model"]["decoder"], "decoder-pipeline"
    caches = [f"{layer}.{kind}" for layer in range(decoder["num_hidden_layers"]) for kind in ("key", "value")]
    stage = {
        "filename": decoder.pop("filename"),
        "inputs": ["input_ids", "attention_mask", *(f"past_key_values.{each}" for each in caches)],
        "outputs": ["logits", *(f"present.{each}" for each in caches)],
    }
    decoder["pipeline"] = [{"layers": stage}]
    path.write_text(json.dumps(config))
    return folder


def test_an_int4_llama_generates_the_tokens_of_its_source_alone_and_in_a_pipeline(server, tmp_path):
    runtimes.export(tmp_path, "tiny", NAME)
    cases = []
    for source in (tmp_path / NAME, as_pipeline(tmp_path / NAME, tmp_path / "pipeline")):
        folder = tmp_path / f"{source.name}-compiled"
        bundle = epcache_json("compile", source, "-o", folder / "out", "--target", AVX2, "--server", server.url)
        report = bundle["models"]["model.onnx"]["report"]
        assert (report["proof"]["verified"], report["partitions"], report["nodes_on_cpu"]) == ("outputs", 1, 0)
        cases.append(runtimes.Case(NAME, source, folder, PROMPT, COUNT))

    alone, staged = runtimes.consume(*cases)
    assert (alone["source"]["providers"], alone["compiled"]["providers"]) == (["CPU"], ["OpenVINO"])
    assert alone["compiled"]["values"] == staged["compiled"]["values"] == alone["source"]["values"]
    assert len(set(alone["source"]["values"])) == COUNT
