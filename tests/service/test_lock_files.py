"""`epcache matrix` and its lock file, with a folder among the builds."""

import json
import shutil

import pytest

from epcache.cli.lock_file import read_lock, write_lock
from epcache.cli.matrix_file import read_matrix
from epcache_base.problems import Problem
from support import models
from support.folders import Folder, tree
from support.servers import AVX2, epcache, epcache_json, ok

MATRIX = f"""
verify = "load"

[builds.npu]
model = "sources/m.onnx"
targets = ["qnn-htp-v73"]
dims = {{ batch = 1 }}

[builds.speech]
model = "sources/speech"
targets = ["{AVX2}"]
dims = {{ "decoder.onnx:beams" = 2 }}
"""


def test_a_locked_matrix_fetches_the_same_bytes_or_fails(server, tmp_path):
    folder, matrix = Folder(), models.saved(MATRIX.encode(), tmp_path / "release.toml")
    model = models.saved(models.dense(), tmp_path / "sources" / "m.onnx")
    folder.saved(tmp_path / "sources" / "speech")
    built = epcache_json("matrix", matrix, "-o", tmp_path / "built", server=server.url)
    folder.assert_is_ready(tmp_path / "built" / AVX2 / "speech")
    lock = (tmp_path / "release.lock").read_bytes()
    assert [each["key"] for each in json.loads(lock)["builds"]] == [
        built["results"][0]["key"],
        built["bundles"][0]["key"],
    ]
    newest_job = ok(server.http.get("/v1/jobs?limit=1"))["jobs"][0]["id"]

    def locked(out, *place, status=0):
        flags = place or ("--server", server.url)
        return epcache_json("matrix", matrix, "--locked", "-o", tmp_path / out, *flags, status=status)

    original = model.read_bytes()
    models.saved(models.dense(), model)
    assert "'npu' have changed" in locked("none", status=1)["detail"]
    shutil.rmtree(tmp_path / "sources")
    locked("fetched"), locked("local", "--data-dir", server.data)
    assert tree(tmp_path / "fetched") == tree(tmp_path / "local") == tree(tmp_path / "built")
    assert ok(server.http.get("/v1/jobs?limit=1"))["jobs"][0]["id"] == newest_job

    # QNN gives other bytes under the same key.
    again = server.compile(original, target="qnn-htp-v73", dim="batch=1", verify="load", force=True)
    assert again["key"] == built["results"][0]["key"]
    problem = locked("none", status=1)
    assert (problem["code"], "compiled again" in problem["detail"]) == ("lock_unmet", True)
    server.http.delete(again["manifest"]).raise_for_status()
    assert "does not have them" in locked("none", status=1)["detail"]
    assert not (tmp_path / "none").exists()
    assert (tmp_path / "release.lock").read_bytes() == lock
    assert "--force" in epcache("matrix", matrix, "--locked", "--force", status=2).stderr


def test_a_lock_is_read_as_git_checks_it_out_and_only_for_its_own_matrix(tmp_path):
    def entries(text):
        return read_matrix(models.saved(text.encode(), tmp_path / "m.toml"))[0]

    own, path = entries('model = "m.onnx"\ndims = { n = 1 }'), tmp_path / "m.lock"
    row = {"build": "m_ctx", "target": "openvino-cpu", "options": own[0].settings(), "kind": "artifact", "files": {}}
    write_lock(path, [row | dict.fromkeys(["source", "key"], "a" * 64)])
    text, clean = path.read_text(), read_lock(path, own)
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_lock(path, own) == clean

    mistakes = [
        (text.encode(), 'model = "m.onnx"\ndims = { n = 2 }', "with other options: 'm_ctx for openvino-cpu'"),
        (text.encode(), 'model = "m.onnx"\ntargets = "t"', "new: 'm_ctx for t'; gone"),
        (text.encode("utf-16"), 'model = "m.onnx"', "not UTF-8"),
        (b"<<<<<<< HEAD\n" + text.encode(), 'model = "m.onnx"', "Invalid JSON"),
    ]
    for content, matrix, named in mistakes:
        path.write_bytes(content)
        with pytest.raises(Problem, match=named):
            read_lock(path, entries(matrix))

    path.write_text("another tool's")
    with pytest.raises(FileExistsError):
        write_lock(path, clean)
    assert path.read_text() == "another tool's"
