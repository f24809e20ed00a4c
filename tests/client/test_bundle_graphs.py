"""How graphs that share a blob are opened, and what a failure of one costs. No machine here loads a shared blob."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from epcache_base.problems import Problem
from epcache_client.local.cache import LocalCache
from epcache_client.sessions import self_tests
from epcache_client.sessions.bucket_loader import BucketLoader
from epcache_client.sessions.origin import Origin
from epcache_client.sessions.records import CachedArtifact

SHARE, STOP = "ep.share_ep_contexts", "ep.stop_share_ep_contexts"


class Options(dict):
    add_session_config_entry = dict.__setitem__


class Device:
    """Stands in for both the runtime and its configuration. A session's output is the name of its model."""

    def __init__(self):
        self.opened = []

    def open(self, model, choice, options):
        self.opened.append((model.name, options))
        return SimpleNamespace(run=lambda *_: [model.name])

    def identity(self):
        return []

    def is_emulated(self, choice):
        return False

    def for_artifact(self):
        return Options()

    def for_source(self, dims):
        return Options()


@pytest.fixture
def start(tmp_path, monkeypatch):
    def session(blobs, wrong=None, strict=False):
        def run_self_test(runtime, model, *_):
            tested.append(model.name)
            if model.name == wrong:
                raise Problem("output_mismatch", "It is wrong.")

        monkeypatch.setattr(self_tests, "run_self_test", run_self_test)
        models = {
            f"{n}.onnx": {"key": n, "files": [f"{n}.onnx", blob], "provider_options": {}} for n, blob in blobs.items()
        }
        inputs = {"x": {"shape": ["n"], "pad": 0}}
        graphs = [
            {"model": f"{n}.onnx", "sizes": {"n": n}, "least": {"n": 1}, "inputs": inputs, "outputs": {}} for n in blobs
        ]
        described = {"inputs": [], "outputs": [{"name": "y", "type": "", "shape": []}], "fix": {}, "graphs": graphs}
        index = {"provider": "Npu", "device": "npu", "models": models, "buckets": {"model.onnx": described}}

        def write(folder):
            (folder / "epcache.json").write_text(json.dumps(index))
            (folder / "model.onnx").touch()

        cache, device, tested, warnings = LocalCache(tmp_path, 1 << 20), Device(), [], []
        tests = [(each["files"], "test.zip", {}) for each in models.values()]
        record = CachedArtifact(cache.add_new(write, None), "epcache.json", "Npu", "npu", {}, self_tests=tests)
        loader = BucketLoader(cache, device, device, lambda code, _: warnings.append(code), strict=strict)
        opened, _ = loader.load(record, lambda: tmp_path / "own.onnx", lambda *_: None)
        opened.epcache = Origin("cache", None, None, None, None, "outputs")

        def ran(length):
            return opened.run(None, {"x": np.ones(length)})[0]

        folder = cache.folder_of(record.entry)
        return SimpleNamespace(
            ran=ran, session=opened, opened=device.opened, tested=tested, warnings=warnings, folder=folder
        )

    return session


def test_graphs_that_share_a_blob_are_tested_and_then_opened_together(start):
    app = start({4: "a.bin", 8: "a.bin", 16: "b.bin"})
    assert app.opened == []
    assert (app.ran(5), app.ran(2)) == ("8.onnx", "4.onnx")
    assert app.opened == [("8.onnx", {SHARE: "1", STOP: "0"}), ("4.onnx", {SHARE: "1", STOP: "1"})]
    assert (app.ran(9), app.opened[2:], app.tested) == ("16.onnx", [("16.onnx", {})], ["4.onnx", "8.onnx", "16.onnx"])


def test_a_graph_that_fails_its_self_test_never_runs(start):
    app = start({4: "a.bin", 8: "b.bin"}, wrong="8.onnx")
    assert [app.ran(length) for length in (8, 7, 3)] == ["model.onnx", "model.onnx", "4.onnx"]
    assert (app.warnings, app.session.epcache.problem.code) == (["output_mismatch"], "output_mismatch")
    with pytest.raises(Problem, match="It is wrong"):
        start({4: "a.bin", 8: "b.bin"}, wrong="8.onnx", strict=True).ran(8)


def test_a_session_outlives_the_eviction_of_its_source(start):
    app = start({4: "a.bin"})
    (app.folder / "model.onnx").unlink()
    assert app.ran(5) == "own.onnx"
