"""Bad input gets a 4xx that names the cause, and leaves nothing on disk."""

import gzip
import json
import pickle
import stat
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor

import httpx
import onnxruntime as ort
import pytest

from support import models
from support.models import model, node, tar, weight, zipped
from support.servers import AVX2, Server, eventually, ok, refused, sha256

GOOD = models.dense().SerializeToString()
GRAPH, DATA = models.split(models.dense())
LIMIT = 2_000_000


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    with Server(
        tmp_path_factory.mktemp("strict"), max_upload_size=LIMIT, max_upload_files=20, max_graph_size=50_000
    ) as up:
        yield up


@pytest.fixture
def server(strict):
    before = strict.stored()
    yield strict
    eventually(lambda: strict.stored() == before, "nothing is left on disk", 20)


def link(kind):
    entry = tarfile.TarInfo()
    entry.type, entry.linkname = kind, "m.onnx"
    return entry


def zip_link():
    entry = zipfile.ZipInfo("weights.bin")
    entry.external_attr = (stat.S_IFLNK | 0o777) << 16
    return zipped({"m.onnx": GRAPH, entry: "elsewhere"})


def compiled():
    context = node(
        "EPContext", ["x"], ["y"], domain="com.microsoft", source="QNNExecutionProvider", ep_cache_context="b"
    )
    return model([context], domains=["com.microsoft"])


def nothing_to_compile():
    only = node("LinearRegressor", ["x"], ["y"], domain="ai.onnx.ml", coefficients=[1.0] * 48, intercepts=[0.0])
    return model([only], outputs=[models.value("y", ("batch", 1))], domains=["ai.onnx.ml"])


def safetensors():
    header = json.dumps({"w": {"dtype": "F32", "shape": [1000], "data_offsets": [0, 4000]}}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(4000)


def sparse_map():
    entry, numbers = tarfile.TarInfo("m.onnx"), b"100000\n" + b"1\n" * 200_000
    entry.size, entry.pax_headers = len(numbers), {"GNU.sparse.major": "1", "GNU.sparse.minor": "0"}
    return gzip.compress(entry.tobuf(tarfile.PAX_FORMAT) + numbers + bytes(2048))


def short_inline_weight():
    source = models.dense()
    source.graph.initializer[0].raw_data = source.graph.initializer[0].raw_data[:-8]
    return source


BAD_BODIES = {
    "empty": (b"", "invalid_model", "empty"),
    "cut short": (GOOD[:-900], "invalid_model", "cut short"),
    "noise": (bytes(range(255, 0, -1)) * 9, "invalid_model", "not an ONNX model"),
    "lfs pointer": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "invalid_model", "Git LFS"),
    "pytorch": (zipped({"archive/data.pkl": b".", "archive/version": b"3"}), "invalid_model", "PyTorch"),
    "old pytorch": (pickle.dumps(0x1950A86A20F9469CFC6C, 2), "invalid_model", "PyTorch"),
    "safetensors": (safetensors(), "invalid_model", "safetensors"),
    "dangling input": (model([node("Relu", ["nowhere"], ["y"])]), "invalid_model", "nowhere"),
    "compiled": (compiled(), "already_compiled", "QNNExecutionProvider"),
    "no weights": (GRAPH, "missing_weights", "'weights.bin'", "tar"),
    "short weights": (tar({"m.onnx": GRAPH, "weights.bin": DATA[:99]}), "invalid_weights", "'weights.bin'", "'w0'"),
    "short inline weight": (short_inline_weight(), "invalid_weights", "'w0'"),
    "weights above": (models.split(models.dense(), "../w.bin")[0], "unsafe_path", "'../w.bin'"),
    "absolute weights": (models.split(models.dense(), "/no/such/w.bin")[0], "unsafe_path", "'/no/such/w.bin'"),
    "unknown operator": (
        model([node("Odd", ["x"], ["y"], domain="own")], domains=["own"]),
        "unknown_operator",
        "own.Odd",
    ),
    "nothing compiled": (nothing_to_compile(), "nothing_compiled", "LinearRegressor"),
    "no model": (zipped({"notes.txt": b"hello"}), "no_model", "'notes.txt'"),
    "two models": (tar({"a.onnx": GOOD, "d/b.onnx": GOOD}), "ambiguous_model", "'a.onnx'", "'d/b.onnx'"),
    "entry above": (tar({"m.onnx": GOOD, "../x": b"x"}), "unsafe_path", "'../x'"),
    "windows entry above": (zipped({"m.onnx": GOOD, "..\\x": b"x"}), "unsafe_path", "x'"),
    "symbolic link": (tar({"m.onnx": GRAPH, "weights.bin": link(tarfile.SYMTYPE)}), "unsafe_path", "link"),
    "hard link": (tar({"m.onnx": GRAPH, "weights.bin": link(tarfile.LNKTYPE)}), "unsafe_path", "link"),
    "zip link": (zip_link(), "unsafe_path", "link"),
    "one name twice": (tar({"m.onnx": GOOD, "./m.onnx": GRAPH}), "invalid_archive", "'m.onnx'"),
    "cut tar": (tar({"m.onnx": GOOD})[:3000], "invalid_archive", "cut short"),
    "cut tar.gz": (tar({"m.onnx": GOOD}, "w:gz")[:-4], "invalid_archive", "cut short"),
    "cut zip": (zipped({"m.onnx": GOOD})[:-30], "invalid_archive", "cut short"),
    "gzip of no tar": (gzip.compress(GOOD), "invalid_archive", "bare .onnx"),
    "tar.xz": (tar({"m.onnx": GOOD}, "w:xz"), "invalid_model", "xz"),
    "large body": (GOOD + bytes(LIMIT), "too_large", "2,000,000", "max_upload_size"),
    "large unzipped": (zipped({"m.onnx": GOOD, "zeros": bytes(LIMIT)}), "too_large", "Unpacked"),
    "large untarred": (tar({"m.onnx": GOOD, "zeros": bytes(LIMIT)}, "w:gz"), "too_large", "Unpacked"),
    "large tar header": (tar({"n" * 3_000_000: b""}, "w:gz"), "too_large", "headers"),
    "large sparse map": (sparse_map(), "too_large", "headers"),
    "many files": (zipped({str(n): b"" for n in range(21)}), "too_large", "max_upload_files"),
    "large graph": (model([node("Relu", ["x"], ["y"], name="n" * 50_000)]), "too_large", "max_graph_size"),
}


@pytest.mark.parametrize("name", BAD_BODIES)
def test_bad_body(server, name):
    body, code, *named = BAD_BODIES[name]
    problem = refused(server.post(body), code, *named)
    assert str(server.data) not in json.dumps(problem)


@pytest.mark.parametrize(
    ("query", "code", "named"),
    [
        ({"target": "openvino-cpu-avx9"}, "unknown_target", [AVX2, "'openvino-cpu'"]),
        ({"target": "openvino-npu-4000"}, "target_unavailable", ["--platform windows-amd64"]),
        ({"toolchain": "../.."}, "unknown_toolchain", ["'default'"]),
        ({"dim": "bach=1"}, "unknown_dimension", ["bach", "batch"]),
        ({"dim": "batch"}, "invalid_request", ["NAME=VALUE"]),
        ({"dim": "batch=-1"}, "invalid_request", ["batch"]),
        ({"dim": ["batch=1", "batch=2"]}, "invalid_request", ["twice"]),
        ({"shape": "z=1x48"}, "unknown_input", ["'x'"]),
        ({"shape": "x=1x47"}, "invalid_shape", ["'x'"]),
        ({"embedd": "true"}, "invalid_request", ["embedd"]),
        ({"name": "../up.onnx"}, "invalid_request", ["name"]),
        ({"name": "a\r\nb"}, "invalid_request", ["control character"]),
        ({"name": "a" * 238}, "invalid_request", ["240 bytes"]),
        ({"tolerance": "nan"}, "invalid_request", ["tolerance"]),
        ({"precision": "bf16"}, "unsupported_precision", ["'f32'"]),
        ({"option": "load_config=/a/path"}, "option_not_allowed", ["load_config"]),
        ({"memory_budget": "100MiB"}, "budget_too_small", ["at least"]),
        ({"sha256": "0" * 64}, "digest_mismatch", [sha256(GOOD)]),
        ({"samples": "inputs.npz"}, "invalid_samples", ["inputs.npz"]),
    ],
)
def test_bad_query(server, query, code, named):
    refused(server.post(GOOD, **query), code, *named)


def test_a_model_in_ort_format(server, tmp_path):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    ort.InferenceSession(GOOD, options, providers=["CPUExecutionProvider"])
    refused(server.post(tmp_path / "model.ort"), "invalid_model", ".ort")


def test_a_body_of_unstated_length_past_the_limit(server):
    refused(server.post(iter([GOOD, bytes(LIMIT)])), "too_large", status=413)


def test_bad_forms(server):
    refused(server.http.post("/v1/compile", data={"target": AVX2}, files={"model": GOOD}), "invalid_request", "query")
    whole = httpx.Request("POST", server.url, files={"model": ("m.onnx", GOOD)})
    headers = {"Content-Type": whole.headers["content-type"]}
    refused(server.post(whole.read()[:-60], headers), "incomplete_upload")
    refused(server.post(whole.read().replace(b"Content-Disposition:", b"\0"), headers), "invalid_request", "multipart")
    refused(server.post(None, files={"model": ("../m.onnx", GOOD)}), "unsafe_path")
    halves = [("samples", (f"{n}.tgz", tar({f"{n}.npz": bytes(LIMIT // 2 + 1)}, "w:gz"))) for n in range(2)]
    refused(server.post(None, files=[("model", GOOD), *halves]), "too_large", "Unpacked")
    as_curl_d_sends = GOOD.replace(b"\n", b""), {"Content-Type": "application/x-www-form-urlencoded"}
    refused(server.post(*as_curl_d_sends), "invalid_model", "--data-binary")


def test_bad_requests_by_digest(server):
    refused(server.http.put(f"/v1/uploads/{'0' * 64}", content=GOOD), "digest_mismatch")
    refused(server.http.put("/v1/uploads/abc", content=GOOD), "invalid_request", "sha256")
    refused(server.http.post("/v1/builds", content=b"{"), "invalid_request", "JSON")
    refused(server.http.post("/v1/builds", content=b'{"\\ud800": 1}'), "invalid_request")
    refused(server.http.post("/v1/builds", content=bytes(5 << 20)), "too_large")
    refused(server.http.post("/v1/builds", json={"model": "0" * 64, "files": {"../w": "0" * 64}}), "unsafe_path")
    ok(server.http.put(f"/v1/uploads/{sha256(GRAPH)}", content=GRAPH), 201)
    refused(server.http.post("/v1/builds", json={"model": sha256(GRAPH)}), "missing_weights")


@pytest.mark.parametrize("path", ["/v1/nothing", "/v1/jobs/none", "/v1/jobs/none/events", f"/v1/artifacts/{'0' * 64}"])
def test_unknown_addresses(server, path):
    refused(server.http.get(path), "not_found", status=404)


def test_a_dropped_upload(server):
    before = server.stored()
    with server.started_upload(len(GOOD), GOOD[:1000]):
        eventually(lambda: server.stored() != before, "the upload starts")


@pytest.mark.parametrize(("length", "start", "status"), [(10**12, b"", b"413"), (LIMIT, safetensors(), b"422")])
def test_the_refusal_does_not_wait_for_the_body(server, length, start, status):
    with server.started_upload(length, start) as connection:
        assert connection.recv(100).split()[1] == status


def test_a_web_page_cannot_drive_the_server(server):
    refused(server.post(GOOD, {"Origin": "https://pages.example"}), "forbidden_origin")
    refused(server.http.get("/v1/jobs", headers={"Host": "rebound.example"}), "forbidden_origin", "allowed_hosts")
    ok(server.http.get("/v1/jobs", headers={"Origin": server.url}))


def test_a_failure_does_not_take_the_source_from_another_job(strict):
    source = model([node("MatMul", ["x", "w"], ["y"])], [weight("w")])
    with ThreadPoolExecutor(4) as pool:
        responses = list(pool.map(lambda dim: strict.post(source, dim=dim), ["a=1", "b=1", "c=1", "batch=1"]))
    assert [response.status_code for response in responses] == [422, 422, 422, 200]
