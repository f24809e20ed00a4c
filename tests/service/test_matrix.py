import contextlib
import json

import pytest

from ep_context import Payload
from epcache.cli.matrix_file import read_matrix
from epcache_base.problems import Problem
from support import models, stock
from support.servers import AVX2, epcache, epcache_json, eventually

MATRIX = f"""
model = "models/m.onnx"
targets = ["openvino-cpu-sse41", "{AVX2}"]
verify = "load"

[builds.one]
dims = {{ batch = 1 }}

[builds.two]
dims = {{ batch = 2 }}
"""


def preparations_in(results):
    return sum(each["report"]["phases"][0]["peak_heap_bytes"] > 0 for each in results)


def has_preparations(data):
    """Such an archive starts with the header of its first file."""
    with contextlib.suppress(FileNotFoundError):  # one is being deleted
        return any(
            b"prepared.json" in Payload(blob, 0, min(64, blob.stat().st_size)).read()
            for blob in data.glob("blobs/*/*/*")
        )
    return True


def test_the_stock_runtime_picks_its_variant_from_a_package(server, tmp_path):
    source = models.dense()
    models.saved(source, tmp_path / "models" / "m.onnx")
    matrix, package = models.saved(MATRIX.encode(), tmp_path / "matrix.toml"), tmp_path / "package"

    results = epcache_json("matrix", matrix, "-o", package, "--package", "--server", server.url)["results"]

    assert len({answer["key"] for answer in results}) == 4
    assert preparations_in(results) == 2
    eventually(lambda: not has_preparations(server.data), "the job's preparations go")
    seen = stock.run([stock.Case(package, models.feed(1), "one"), stock.Case(package, models.feed(2), "two")])
    assert [facts["variant"] for facts in seen] == [AVX2] * 2
    for batch, facts in enumerate(seen, 1):
        stock.assert_close(facts["values"], stock.reference(source, models.feed(batch)))
    # Without them, a CPU that has bfloat16 would compute in it.
    variant = json.loads((package / "manifest.json").read_text())["components"]["one"]["variants"][AVX2]
    assert variant["executor_info"]["ort"]["provider_options"] == stock.F32

    matrix.write_text(MATRIX + "[builds.wrong]\ndims = { bach = 3 }\n")
    problem = epcache_json("matrix", matrix, "-o", tmp_path / "none", "--data-dir", server.data, status=1)
    assert problem["code"] == "matrix_failed"
    assert [(each["name"], each["code"]) for each in problem["failures"]] == [("wrong.onnx", "unknown_dimension")] * 2
    assert not (tmp_path / "none").exists()
    matrix.write_text(MATRIX.replace("batch = ", "batch = 1"))
    local = epcache_json("matrix", matrix, "-o", tmp_path / "local", "--data-dir", tmp_path / "data")["results"]
    assert preparations_in(local) == 2
    assert not has_preparations(tmp_path / "data")
    matrix.write_text(MATRIX)
    assert epcache("matrix", matrix, "-o", tmp_path / "again", "--data-dir", server.data).stdout.count("(hit)") == 4


def test_a_file_from_windows_means_the_same_and_tables_add_to_the_defaults(tmp_path):
    text = "dims = { length = 8 }\n" + MATRIX
    plain = read_matrix(models.saved(text.encode(), tmp_path / "a.toml"))
    assert read_matrix(models.saved(text.replace("\n", "\r\n").encode("utf-8-sig"), tmp_path / "b.toml")) == plain
    assert (plain[0][0].options.dims, plain[0][0].model) == ({"length": 8, "batch": 1}, tmp_path / "models/m.onnx")


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (MATRIX.encode("utf-16"), "UTF-8"),
        (b'model = "m.onnx', "not valid TOML"),
        (b"", "model: Field required"),
        (b'model = "m.onnx"\ndim = { a = 1 }', "dim: there is no such field"),
        (b'model = "m.onnx"\ntarget = "t"', 'targets = ["t"]'),
        (b'model = "m.onnx"\n[[builds]]\nname = "a"', "builds"),
        (b'model = "m.onnx"\n[builds."../up"]', "no folder"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, named):
    with pytest.raises(Problem) as raised:
        read_matrix(models.saved(text, tmp_path / "matrix.toml"))
    assert raised.value.code == "invalid_matrix"
    assert named in raised.value.detail
