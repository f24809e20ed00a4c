"""Which of a version's files are downloaded."""

import functools
import subprocess

import pytest

from epcache.config.hooks import Rule
from epcache.config.settings import Settings
from epcache.hooks.downloads import download_source
from epcache.hooks.registry import RemoteFile
from epcache.uploads.spool import Spools
from epcache_base.problems import Problem
from support import models


def graph(location="weights.bin"):
    return models.split(models.dense(), location)[0]


def downloaded(folder, contents, **settings):
    paths = []

    def chunks(path):
        paths.append(path)
        yield contents[path]

    files = {path: RemoteFile(functools.partial(chunks, path)) for path in contents}
    with Spools.within(folder) as spools:
        download_source(files, Rule(match="*"), spools, Settings(**settings))
    return paths


@pytest.mark.parametrize(
    ("location", "path"),
    [("data/Weights.BIN", "data/weights.bin"), ("data\\w.bin", "data/W.bin"), ("cafe\u0301.bin", "caf\u00e9.bin")],
    ids=["case", "slashes", "unicode"],
)
def test_only_the_files_that_the_model_names(tmp_path, location, path):
    contents = {"top/m.onnx": graph(location), f"top/{path}": b"w", "top/other.bin": b"x", path: b"outside"}
    assert downloaded(tmp_path, contents) == ["top/m.onnx", f"top/{path}"]


def test_text_that_only_looks_like_a_location_names_nothing(tmp_path):
    model = models.dense()
    model.metadata_props.add(key="location", value="other.bin")
    assert downloaded(tmp_path, {"m.onnx": model.SerializeToString(), "other.bin": b"x"}) == ["m.onnx"]


@pytest.mark.parametrize(
    ("limit", "code"), [({"compile_timeout": 0.001}, "timeout"), ({"max_graph_size": 10}, "too_large")]
)
def test_a_limit_is_not_taken_for_a_model_without_weights(tmp_path, limit, code):
    with pytest.raises(Problem) as raised:
        downloaded(tmp_path, {"m.onnx": graph(), "weights.bin": b"w"}, **limit)
    assert raised.value.code == code


def test_the_model_is_parsed_without_the_servers_environment(tmp_path, monkeypatch):
    environments, popen = [], subprocess.Popen

    def recording(command, **options):
        environments.append(options["env"])
        return popen(command, **options)

    monkeypatch.setattr(subprocess, "Popen", recording)
    monkeypatch.setenv("HOOK_SECRET", "hidden")
    assert downloaded(tmp_path, {"m.onnx": graph(), "weights.bin": b"w"}) == ["m.onnx", "weights.bin"]
    (environment,) = environments
    assert "hidden" not in environment.values()
