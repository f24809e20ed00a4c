"""`hf://` addresses, fetched in a process of their own since huggingface_hub reads its variables once."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

from support import models
from support.folders import tree
from support.registries import Mock
from support.servers import sha256

FETCH = """
import json, sys
from epcache.cli.hub_source import fetch, fetch_folder, is_folder
from epcache.domain.errors import Problem
for url in sys.argv[1:]:
    try:
        path = fetch_folder(url, ["other.*"], lambda _: None) if is_folder(url) else fetch(url, lambda _: None)
        print(json.dumps(str(path)))
    except Problem as problem:
        print(json.dumps(problem.code))
"""
COMMIT = "c" * 40


def fetched(*urls, **variables):
    printed = subprocess.check_output([sys.executable, "-c", FETCH, *urls], env=os.environ | variables)
    return [json.loads(line) for line in printed.splitlines()]


def test_a_model_comes_with_the_weights_that_it_names(tmp_path):
    graph, weights = models.split(models.dense(), "data/weights.bin")
    files = {"onnx/model.onnx": graph, "onnx/data/weights.bin": weights, "onnx/other.bin": b"x", "alone.onnx": graph}

    def resolve(seen):
        revision, path = seen.path.split("/", 5)[4:]
        if revision not in ("v1", COMMIT):
            return 404, {"x-error-code": "RevisionNotFound"}, b""
        if path not in files:
            return 404, {"x-error-code": "EntryNotFound"}, b""
        return 200, {"x-repo-commit": COMMIT, "etag": sha256(files[path])}, files[path]

    with contextlib.closing(Mock()) as hub:
        hub.routes["/acme/m/resolve/*"] = resolve
        listed = [{"rfilename": path} for path in files]
        hub.routes["/api/models/acme/m/revision/v1"] = {"id": "acme/m", "sha": COMMIT, "siblings": listed}
        hub.routes["/acme/gated/*"] = lambda _: (403, {"x-error-code": "GatedRepo"}, b"")
        expected = {
            "m/alone.onnx@v1": "missing_weights",
            "m/absent.onnx@v1": "not_found",
            "m/onnx/model.onnx@v2": "not_found",
            "gated/model.onnx": "forbidden",
            "m@v1/onnx/data/": "no_model",
            "m@v1/onnx/@v1": "invalid_request",
        }
        urls = [f"hf://acme/{each}" for each in ("m/onnx/model.onnx@v1", "m@v1/onnx/model.onnx", *expected)]
        variables = {"HF_ENDPOINT": hub.url, "HF_TOKEN": "hf_test"}
        model, again, *codes = fetched(*urls, **variables, HF_HOME=str(tmp_path / "one"))
        whole, part = fetched("hf://acme/m@v1", "hf://acme/m/onnx/@v1", **variables, HF_HOME=str(tmp_path / "all"))
    assert tree(Path(whole)) == {path: content for path, content in files.items() if "other" not in path}
    assert Path(part) == Path(whole, "onnx")
    assert (again, codes) == (model, list(expected.values()))
    beside = {path.name: path.read_bytes() for path in Path(model).parent.rglob("*") if path.is_file()}
    assert beside == {"model.onnx": graph, "weights.bin": weights}
    assert {each.headers["authorization"] for each in hub.asked("/acme")} == {"Bearer hf_test"}


def test_a_model_of_the_real_hub():
    expected = models.minilm("model_quantized.onnx")
    assert fetched("hf://Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx") == [str(expected)]
