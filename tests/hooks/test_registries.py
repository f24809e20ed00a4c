"""One server with every hook of the manual's page, whose configuration and commands are taken from there."""

import contextlib
import io
import json
import os
import re
import shlex
import sqlite3
import subprocess
import tarfile
import time
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest

from support import models, stock
from support.calibration import inputs
from support.disproofs import disprove
from support.folders import Folder
from support.infrastructure import BUCKET, free_ports, program
from support.registries import (
    SECRET,
    Distribution,
    MLflow,
    Mock,
    announce,
    deliveries,
    ended,
    only,
    signature,
    signed,
)
from support.servers import AVX2, EPCACHE, Server, eventually, ok, refused, sha256

PAGE = (Path(__file__).parents[2] / "docs/guides/registries.md").read_text()
HUB_TOKEN, PASSWORD = "the-hubs-token", "the-robots-password"
MLFLOW_HEADERS = ("X-MLflow-Delivery-Id", "X-MLflow-Timestamp", "X-MLflow-Signature")
HARBOR = """
[hooks.harbor]
kind = "oci"
url = "{url}"
secret = "{secret}"
username = "robot"
password = "{password}"
rules = [{{ match = "team/*", targets = ["{target}"], dims = {{ batch = 2 }} }}]
"""
BUDGETED = """
[hooks.budgeted]
kind = "generic"
url = "{url}/files"
secret = "{secret}"
rules = [{{ match = "*", targets = ["{target}"], dims = {{ batch = 2 }}, memory_budget = "1GiB", verify = "load" }}]

[hooks.bucketed]
kind = "generic"
url = "{url}/files"
secret = "{secret}"
rules = [{{ match = "*", targets = ["{target}"], buckets = {{ batch = [1, 2] }}, verify = "load" }}]
"""
CALIBRATED = """
[hooks.calibrated]
kind = "generic"
url = "{url}/files"
secret = "{secret}"
rules = [
    {{ match = "held", targets = ["{target}"], calibration = "data.zip", bundle = true, verify = "load" }},
    {{ match = "*", targets = ["{target}"], calibration = "data.zip", quantize = "w8a16", verify = "load" }},
]
"""
FOLDERS = """
[[hooks.oci.rules]]
match = "folders/*"
bundle = true
omit = "*.safetensors"
targets = ["{target}"]
variants.one.dims = {{ batch = 1 }}
variants.two.dims = {{ batch = 2 }}
"""
BY_NAME = """
[hooks.by-name]
kind = "mlflow"
url = "{url}"
secret = "{secret}"
rules = [{{ match = "*" }}]
"""
# The same bytes serve most tests, so that few of them wait for a compile.
SOURCE = models.dense()
GRAPH, WEIGHTS = models.split(SOURCE)
APART = {"model.onnx": GRAPH, "weights.bin": WEIGHTS}
FIRST, SECOND = ({"model.onnx": models.dense().SerializeToString()} for _ in range(2))


@pytest.fixture(scope="module")
def site(tmp_path_factory, s3):
    folder = tmp_path_factory.mktemp("hooks")
    with contextlib.ExitStack() as stack:
        mlflow = stack.enter_context(contextlib.closing(MLflow(folder / "mlflow")))
        mock, storage, stranger = (stack.enter_context(contextlib.closing(Mock())) for _ in range(3))
        port, registry_port = free_ports(2)
        page = PAGE.replace("127.0.0.1:8000", f"127.0.0.1:{port}").replace(
            "127.0.0.1:5001", f"127.0.0.1:{registry_port}"
        )
        page = page.replace("http://127.0.0.1:5000", mlflow.url).replace("http://127.0.0.1:5002", mock.url)
        page = page.replace("https://huggingface.co", mock.url).replace("https://*.hf.co", storage.url)
        page = page.replace("s3://mlflow/", f"s3://{BUCKET}/")
        blocks = {kind: re.findall(rf"```{kind}\n(.*?)```", page, re.S) for kind in ("toml", "yaml", "sh")}
        others = (HARBOR + BUDGETED + CALIBRATED).format(url=mock.url, secret=SECRET, password=PASSWORD, target=AVX2)
        others += FOLDERS.format(target=AVX2)
        others += BY_NAME.format(url=mlflow.url.replace("127.0.0.1", "localhost"), secret=SECRET)
        config = "\n".join([*blocks["toml"], others]).replace("\ntargets =", '\nverify = "load"\ntargets =')
        (folder / "epcache.toml").write_text(config)
        (folder / "hub-token").write_text(HUB_TOKEN + "\n")
        mock.routes["/ended"] = b""
        notifications = blocks["yaml"][0].replace("SECRET", SECRET)
        registry = stack.enter_context(contextlib.closing(Distribution(folder / "oci", registry_port, notifications)))
        settings = {"config": str(folder / "epcache.toml"), "HOOK_SECRET": SECRET, "max_upload_size": "1MiB"}
        settings["waits"] = {"hooks.runner._POLL_SECONDS": 0.15}
        server = stack.enter_context(Server(folder / "server", port, **settings, **s3.variables))
        commands = dict(zip(("mlflow", "oci", "generic", "list"), blocks["sh"], strict=True))
        mocks = {"mock": mock, "storage": storage, "stranger": stranger}
        yield SimpleNamespace(server=server, mlflow=mlflow, registry=registry.ready(), commands=commands, **mocks)
        shown = server.log.read_text() + json.dumps(deliveries(server))
        assert [secret for secret in (SECRET, HUB_TOKEN, PASSWORD) if secret in shown] == []
        assert stranger.seen == []


def shell(script, folder):
    path = f"{Path(program('oras', 'conda-forge')).parent}:{Path(EPCACHE).parent}:{os.environ['PATH']}"
    environment = {"PATH": path, "HOME": str(folder), "HOOK_SECRET": SECRET}
    done = subprocess.run(
        ["sh", "-ec", script], cwd=folder, env=environment, capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def version_of(server, reference):
    return ok(server.http.get(f"/v1/models/{reference}"))["version"]


def save(files, folder):
    for path, content in files.items():
        models.saved(content, folder / path)


def test_a_generic_delivery_is_compiled_named_and_called_back(site, tmp_path):
    server, mock = site.server, site.mock
    answers = iter([503])
    mock.routes["/ended"] = lambda _: (next(answers, 204), {}, b"")
    mock.offer("/files/scorer/7", FIRST)
    save(FIRST, tmp_path)
    first, repeat = (json.loads(shell(site.commands["generic"], tmp_path))["deliveries"][0] for _ in range(2))
    assert first["id"] == repeat["id"]
    done = ended(server, id=first["id"])
    assert (done["model"], version_of(server, "inhouse/scorer:prod")) == ("inhouse/scorer:7", "7")
    assert len(mock.asked("/files/scorer/7")) == 1

    call = ended(server, direction="out", job=done["job"])
    tries = [each for each in mock.asked("/ended") if each.headers["webhook-id"] == call["id"]]
    assert (call["faults"], len(tries)) == (1, 2)
    for each in tries:
        assert each.headers["webhook-signature"] == signature(call["id"], each.headers["webhook-timestamp"], each.body)
        assert json.loads(each.body)["job"] == ok(server.http.get(f"/v1/jobs/{done['job']}"))
    listed = json.loads(shell(site.commands["list"].strip() + " --json", tmp_path))["deliveries"]
    assert [each["id"] for each in listed[:2]] == [call["id"], done["id"]]
    assert ok(server.http.get("/v1/deliveries", params={"before": call["id"], "limit": 1}))["deliveries"] == [done]


def test_a_version_with_buckets_is_the_bundle_that_a_machine_gets(site):
    site.mock.offer("/files/bucketed/1", FIRST)
    done = ended(site.server, id=announce(site.server, "bucketed", "1", FIRST, hook="bucketed")["id"])
    found = ok(site.server.http.post("/v1/resolve", json={"model": done["model"], "target": AVX2}))
    listed = ok(site.server.http.get("/v1/bundles", params={"search": "bucketed"}))["bundles"]
    assert (found["kind"], found["cache"], [each["key"] for each in listed]) == ("bundle", "hit", [found["key"]])


def test_a_version_built_within_a_memory_budget_is_a_hit_for_whoever_names_it(site):
    server, files = site.server, {"model.onnx": models.dense().SerializeToString()}
    site.mock.offer("/files/budgeted/1", files)
    done = ended(server, id=announce(server, "budgeted", "1", files, hook="budgeted")["id"])
    job = ok(server.http.get(f"/v1/jobs/{done['job']}"))
    assert job["order"]["builds"][0]["memory_budget"] == 1 << 30
    jobs = ok(server.http.get("/v1/jobs"))
    machine = {
        "onnxruntime": metadata.version("onnxruntime"),
        "providers": {stock.OPENVINO: metadata.version("onnxruntime-ep-openvino")},
        "devices": [{"provider": stock.OPENVINO, "device": "cpu", "isa": "avx2"}],
    }
    for fields in ({"machine": machine}, {"target": AVX2}):
        result = ok(server.http.post("/v1/resolve", params={"wait": False}, json={"model": "budgeted:1", **fields}))
        assert (result["cache"], result["key"]) == ("hit", job["results"][0]["key"])
    assert ok(server.http.get("/v1/jobs")) == jobs


@pytest.mark.parametrize("name", ["held", "quantised"])
def test_a_version_keeps_its_calibration_data_to_itself(site, name):
    server, data = site.server, inputs(seed=1)
    files = FIRST | {"data.zip": models.zipped(data)}
    site.mock.offer(f"/files/{name}/1", files)
    ended(server, id=announce(server, name, "1", files, hook="calibrated")["id"])
    version = ok(server.http.get(f"/v1/models/{name}:1"))
    assert (version["calibration_files"], [file["name"] for file in version["files"]]) == (len(data), ["model.onnx"])
    result = ok(server.http.post("/v1/resolve", params={"wait": False}, json={"model": f"{name}:1", "target": AVX2}))
    assert bool(result.get("quantised")) == (name == "quantised")


def test_a_delivery_that_a_newer_release_left_half_done_is_finished(site):
    server, files = site.server, {"model.onnx": models.dense().SerializeToString()}
    site.mock.offer("/files/newer", files)
    done = ended(server, id=announce(server, "newer", "1", files, folder="newer")["id"])
    with contextlib.closing(sqlite3.connect(server.data / "index.sqlite", timeout=30)) as index, index:
        index.execute(
            """UPDATE deliveries SET status = 'pending', finished_at = NULL,
                event = json_set(event, '$.added', 1), version = json_set(version, '$.added', 1),
                source = json_set(source, '$.added', 1, '$.files.added', 1)
            WHERE id = ?""",
            [done["id"]],
        )
    assert ended(server, id=done["id"])["job"] == done["job"]
    # The next delivery of the model reads that row too, and takes the files from it.
    ended(server, id=announce(server, "newer", "2", files, folder="newer")["id"])
    assert (version_of(server, "inhouse/newer:latest"), len(site.mock.asked("/files/newer"))) == ("2", 1)


def test_a_file_that_is_no_model_fails_in_its_job(site):
    files = {"model.onnx": GRAPH[:-9], "weights.bin": WEIGHTS}
    site.mock.offer("/files/cut/1", files)
    failed = ended(site.server, "failed", id=announce(site.server, "cut", "1", files)["id"])
    assert (failed["problem"]["code"], bool(failed["job"])) == ("invalid_model", True)


def test_a_late_delivery_moves_nothing_back(site):
    server, now = site.server, time.time()
    site.mock.offer("/files/shared", FIRST)
    for version, age, expected in (("b", 20, "b"), ("a", 30, "b"), ("c", 10, "c")):
        sent = announce(server, "late", version, FIRST, folder="shared", aliases=["prod"], time=now - age)
        ended(server, id=sent["id"])
        assert [version_of(server, f"inhouse/late:{alias}") for alias in ("prod", "latest")] == [expected] * 2


def test_of_two_deliveries_in_one_second_the_later_wins(site):
    server, now = site.server, int(time.time())
    early = ended(server, "failed", id=announce(server, "tie", "a", FIRST, aliases=["prod"], time=now)["id"])
    for version in "ab":
        site.mock.offer(f"/files/tie/{version}", FIRST)
    ended(server, id=announce(server, "tie", "b", FIRST, aliases=["prod"], time=now)["id"])
    ok(server.http.post(f"/v1/deliveries/{early['id']}/retry"))
    ended(server, id=early["id"])
    assert [version_of(server, f"inhouse/tie:{alias}") for alias in ("prod", "latest")] == ["b", "b"]


def test_a_time_in_milliseconds_is_refused(site):
    fields = {"name": "m", "version": "1", "files": {"model.onnx": "0" * 64}, "time": time.time() * 1000}
    body = json.dumps(fields).encode()
    answer = site.server.http.post("/v1/hooks/inhouse", content=body, headers=signed(body))
    refused(answer, "invalid_request", "seconds since 1970")


def test_an_mlflow_workspace_is_not_taken_for_the_default_one(site):
    def send(workspace):
        event = {"entity": "model_version", "action": "created", "data": {"name": "unruled", "version": "1"}}
        body = json.dumps(event | {"workspace": workspace}).encode()
        return site.server.http.post("/v1/hooks/mlflow", content=body, headers=signed(body, names=MLFLOW_HEADERS))

    refused(send("team"), "invalid_request", "workspace")
    assert only(send("default"))["status"] == "ignored"


def test_a_transient_error_is_retried_and_a_failure_can_be(site):
    server, answers = site.server, iter([500, 404])
    site.mock.routes["/files/flaky/1/model.onnx"] = lambda _: (next(answers, 200), {}, FIRST["model.onnx"])
    failed = ended(server, "failed", id=announce(server, "flaky", "1", FIRST)["id"])
    assert (failed["faults"], failed["problem"]["code"]) == (2, "not_found")
    assert ok(server.http.post(f"/v1/deliveries/{failed['id']}/retry"))["status"] == "pending"
    assert ended(server, id=failed["id"])["problem"] is None
    refused(server.http.post(f"/v1/deliveries/{failed['id']}/retry"), "invalid_request", "succeeded")
    refused(server.http.post("/v1/deliveries/%00/retry"), "not_found")


@pytest.mark.parametrize("code", ["forbidden_origin", "digest_mismatch", "too_large", "no_model", "ambiguous_model"])
def test_a_version_that_cannot_be_fetched_gets_no_name(site, code):
    files = {"no_model": {"model.pt": b"x"}, "ambiguous_model": {"a.onnx": b"a", "b.onnx": b"b"}}.get(code, FIRST)
    site.mock.routes[f"/files/{code}/1/model.onnx"] = {
        "forbidden_origin": lambda _: (302, {"location": f"{site.stranger.url}/model.onnx"}, b""),
        "too_large": bytes(2 << 20),
    }.get(code, b"other bytes")
    assert ended(site.server, "failed", id=announce(site.server, code, "1", files)["id"])["problem"]["code"] == code
    refused(site.server.http.get(f"/v1/models/inhouse/{code}:1"), "not_found")


@pytest.mark.parametrize(
    ("name", "files"), [("drive", {"D:m.onnx": FIRST["model.onnx"]}), ("packed", {"m.tar": models.tar({"nul": b""})})]
)
def test_a_version_with_a_path_that_is_unsafe_on_windows_fails(site, name, files):
    ((path, content),) = files.items()
    site.mock.routes |= {f"/files/{name}/1/{each}": content for each in (path, path.replace(":", "%3A"))}
    problem = ended(site.server, "failed", id=announce(site.server, name, "1", files)["id"])["problem"]
    assert (problem["code"], "Windows" in problem["detail"]) == ("unsafe_path", True)


def test_what_is_not_authentic_fresh_and_well_formed_is_refused(site):
    post, before = site.server.http.post, {each["id"] for each in deliveries(site.server, direction="in")}
    body = json.dumps({"name": "m", "version": "1", "files": {"model.onnx": "0" * 64}}).encode()
    for hook, names in (("inhouse", {}), ("mlflow", {"names": MLFLOW_HEADERS})):
        for headers in ({}, signed(body, secret="other", **names), signed(body + b" ", **names)):
            refused(post(f"/v1/hooks/{hook}", content=body, headers=headers), "unauthorized")
        for age in (400, -400):
            refused(
                post(f"/v1/hooks/{hook}", content=body, headers=signed(body, age=age, **names)),
                "unauthorized",
                "clocks",
            )
        for bad in (b"", b"[]", b"{}", b"\xff"):
            refused(post(f"/v1/hooks/{hook}", content=bad, headers=signed(bad, **names)), "invalid_request")
    for hook, header in (("oci", "Authorization"), ("hub", "X-Webhook-Secret")):
        for headers in ({}, {header: SECRET[:-1]}, {header: b"\xe9"}):
            refused(post(f"/v1/hooks/{hook}", content=b"{}", headers=headers), "unauthorized", header)
        refused(post(f"/v1/hooks/{hook}", content=b"[", headers={header: SECRET}), "invalid_request")
    climbing = body.replace(b"model.onnx", b"../model.onnx")
    refused(post("/v1/hooks/inhouse", content=climbing, headers=signed(climbing)), "unsafe_path")
    refused(post("/v1/hooks/inhouse", content=bytes(5 << 20)), "too_large")
    for hook in ("ci", "other"):
        refused(post(f"/v1/hooks/{hook}", content=body, headers=signed(body)), "not_found")
    assert {each["id"] for each in deliveries(site.server, direction="in")} == before


def test_oras_pulls_what_the_stock_runtime_runs(site, tmp_path):
    server = site.server
    save(APART, tmp_path)
    shell(site.commands["oci"], tmp_path)
    stock.assert_runs_like(SOURCE, models.feed(), tmp_path / "compiled" / "model_ctx.onnx")
    done = ended(server, subject="models/encoder@1.0")
    assert done["model"] == f"models/encoder:{version_of(server, 'models/encoder:1.0')}"
    assert "epcache pushed" in ended(server, "ignored", subject=f"models/encoder@1.0-{AVX2}")["reason"]
    assert sorted(ok(site.registry.http.get("/v2/models/encoder/tags/list"))["tags"]) == ["1.0", f"1.0-{AVX2}"]

    save(APART, tmp_path / "folder")
    address = site.registry.url.removeprefix("http://")
    shell(f"oras push --plain-http {address}/models/encoder:latest folder", tmp_path)
    assert ended(server, subject="models/encoder@latest")["model"] != done["model"]
    shell(f"oras tag --plain-http {address}/models/encoder:1.0 latest", tmp_path)
    eventually(lambda: len(deliveries(server, subject="models/encoder@latest", status="succeeded")) == 2, "it moves")
    assert version_of(server, "models/encoder:latest") == version_of(server, "models/encoder:1.0")


def test_a_folder_goes_back_to_the_registry_as_a_folder(site, tmp_path):
    server, folder, address = site.server, Folder(), site.registry.url.removeprefix("http://")
    files = folder.files | {"model.safetensors": bytes(2 << 20)}  # past max_upload_size, were it downloaded
    save(files, tmp_path)
    shell(f"oras push --plain-http {address}/folders/speech:1 {shlex.join(files)}", tmp_path)
    ended(server, subject="folders/speech@1")
    shell(f"oras pull --plain-http {address}/folders/speech:1-{AVX2}-two -o compiled", tmp_path)
    folder.assert_is_ready(tmp_path / "compiled")
    named = ok(
        server.http.post("/v1/resolve", params={"wait": False}, json={"model": "folders/speech:1", "target": AVX2})
    )
    assert set(named["models"]) == set(folder.sources)

    save({"encoder.onnx": GRAPH[:-9]}, tmp_path)
    shell(f"oras push --plain-http {address}/folders/speech:2 {shlex.join(files)}", tmp_path)
    problem = ended(server, "failed", subject="folders/speech@2")["problem"]
    assert (problem["code"], "'encoder.onnx'" in problem["detail"]) == ("bundle_failed", True)
    assert version_of(server, "folders/speech") == version_of(server, "folders/speech:1")


def test_harbor_behind_a_token_service(site, tmp_path):
    server, mock, realm = site.server, site.mock, [f"{site.stranger.url}/token"]

    def guarded(seen):
        if seen.headers.get("authorization") != "Bearer granted":
            return 401, {"www-authenticate": f'Bearer realm="{realm[0]}",service="harbor-registry"'}, b""
        answer = site.registry.http.request(seen.method, seen.path, headers=seen.headers, content=seen.body)
        return answer.status_code, dict(answer.headers), answer.content

    mock.routes |= {"/v2/*": guarded, "/service/token": {"token": "granted"}}
    save(APART, tmp_path)
    shell(f"oras push --plain-http {site.registry.url.removeprefix('http://')}/team/m:v1 {' '.join(APART)}", tmp_path)
    assert "No rule" in ended(server, "ignored", hook="oci", subject="team/m@v1")["reason"]

    def send(**event):
        return server.http.post("/v1/hooks/harbor", json=event, headers={"Authorization": SECRET})

    resource = {"digest": "sha256:0", "tag": "v1", "resource_url": f"{site.stranger.url}/team/m:v1"}
    data, now = {"resources": [resource], "repository": {"repo_full_name": "team/m"}}, int(time.time())
    sent = only(send(type="PUSH_ARTIFACT", occur_at=now, event_data=data))
    assert ended(server, "failed", id=sent["id"])["problem"]["code"] == "forbidden_origin"
    realm[0] = f"{mock.url}/service/token"
    ok(server.http.post(f"/v1/deliveries/{sent['id']}/retry"))
    ended(server, id=sent["id"])
    assert f"v1-{AVX2}" in ok(site.registry.http.get("/v2/team/m/tags/list"))["tags"]
    login = next(httpx.BasicAuth("robot", PASSWORD).auth_flow(httpx.Request("GET", mock.url))).headers["authorization"]
    assert {each.headers["authorization"] for each in mock.asked("/service/token")} == {login}

    as_cloud_event = send(type="harbor.artifact.pushed", time=datetime.fromtimestamp(now, UTC).isoformat(), data=data)
    assert only(as_cloud_event)["id"] == sent["id"]
    assert only(send(type="PUSH_ARTIFACT", occur_at=now - 90_000, event_data=data))["status"] == "failed"
    assert ok(send(type="PULL_ARTIFACT", occur_at=now, event_data=data), 202) == {"deliveries": []}


def test_the_hub_is_asked_where_a_branch_points(site):
    server, mock, storage = site.server, site.mock, site.storage
    one, two = "1" * 40, "2" * 40
    files = {f"onnx/{path}": content for path, content in APART.items()} | {"onnx/other.onnx_data": b"unused"}
    storage.offer("/blobs", files)
    siblings = [{"rfilename": path, "lfs": {"sha256": sha256(content)}} for path, content in files.items()]
    commits = {sha: {"sha": sha, "siblings": siblings} for sha in (one, two)}
    mock.offer("/api/models/acme/m/revision", commits)
    mock.routes["/acme/m/resolve/*"] = lambda seen: (
        302,
        {"location": f"{storage.url}/blobs/{seen.path.split('/', 5)[5]}"},
        b"",
    )

    def send(old, new, ref="refs/heads/main"):
        event = {"event": {"action": "update", "scope": "repo.content"}, "repo": {"type": "model", "name": "acme/m"}}
        event["updatedRefs"] = [{"ref": ref, "oldSha": old, "newSha": new}]
        return server.http.post("/v1/hooks/hub", json=event, headers={"X-Webhook-Secret": SECRET})

    # The third is late. The last repeats a move, after a forced push has undone it.
    for old, new, head in ((None, one, one), (one, two, two), (None, one, two), (two, one, one), (one, two, two)):
        mock.routes["/api/models/acme/m/revision/main"] = commits[head]
        sent = ended(server, id=only(send(old, new))["id"])
        assert version_of(server, "acme/m:main") == head
    assert only(send(one, two))["id"] == sent["id"]
    assert ok(send(None, one, "refs/pr/1"), 202) == {"deliveries": []}
    assert only(send(None, one, "refs/heads/draft"))["status"] == "ignored"
    assert [each.path for each in storage.seen] == ["/blobs/onnx/model.onnx", "/blobs/onnx/weights.bin"] * 2
    assert {each.headers.get("authorization") for each in storage.seen} == {None}
    assert {each.headers.get("authorization") for each in mock.asked("/acme")} == {f"Bearer {HUB_TOKEN}"}


def test_mlflow_versions_are_compiled_and_tagged(site, s3, tmp_path):
    server, mlflow, name = site.server, site.mlflow.ready(), "ranker"
    mlflow.post("registered-models/create", name=name)
    assert mlflow.register(name, APART) == "1"  # before there is a webhook
    shell(site.commands["mlflow"], tmp_path)
    events = [{"entity": "MODEL_VERSION_TAG", "action": "SET"}]
    mlflow.post("webhooks", name="tags", url=f"{server.url}/v1/hooks/mlflow", secret=SECRET, events=events)
    # MLflow sends in the background, so a refusal would otherwise show only as a delivery that never comes.
    trials = mlflow.try_webhooks()
    assert {hook: each.get("response_status") for hook, each in trials.items()} == {"epcache": 202, "tags": 202}, trials
    assert json.loads(trials["tags"]["response_body"]) == {"deliveries": []}

    mlflow.register(name, {"MLmodel": b"flavors: {}", **{f"data/{p}": c for p, c in APART.items()}}, logged=True)
    ended(server, subject="ranker:2")
    tags = mlflow.tags(name, "2")
    addresses = [tags.pop(f"epcache.artifact.{AVX2}.{variant}") for variant in ("single", "bulk")]
    assert tags == {"epcache.status": "succeeded", "epcache.model": "ranker:2"}
    assert addresses[0] != addresses[1]
    with tarfile.open(fileobj=io.BytesIO(httpx.get(addresses[1], trust_env=False).content)) as archive:
        assert archive.getnames()[0] == "model_ctx.onnx"

    mlflow.post("registered-models/alias", name=name, alias="prod", version="1")
    ended(server, subject="ranker:1@prod")
    assert [version_of(server, f"ranker:{alias}") for alias in ("prod", "latest")] == ["1", "2"]
    mlflow.post("registered-models/alias", name=name, alias="prod", version="2")
    ended(server, subject="ranker:2@prod")
    late = {
        "entity": "model_version_alias",
        "action": "created",
        "data": {"name": name, "alias": "prod", "version": "1"},
    }
    body = json.dumps(late).encode()
    sent = only(server.http.post("/v1/hooks/mlflow", content=body, headers=signed(body, names=MLFLOW_HEADERS)))
    ended(server, "ignored", id=sent["id"])

    mlflow.register(name, {"model.onnx": GRAPH})
    mlflow.post("registered-models/alias", name=name, alias="prod", version="3")
    for subject in ("ranker:3", "ranker:3@prod"):
        assert ended(server, "failed", subject=subject)["job"]
    tags = mlflow.tags(name, "3")
    assert tags["epcache.status"] == "failed"
    assert "weights.bin" in tags["epcache.error"]
    assert [version_of(server, f"ranker:{alias}") for alias in ("prod", "latest")] == ["2", "2"]

    mlflow.register_in_bucket(name, APART, s3, f"s3://{BUCKET}/artifacts-private")
    problem = ended(server, "failed", subject="ranker:4")["problem"]
    assert (problem["code"], "artifact_prefixes" in problem["detail"]) == ("forbidden_origin", True)
    mlflow.register_in_bucket(name, APART, s3, f"s3://{BUCKET}/artifacts/1")
    ended(server, subject="ranker:5")
    assert mlflow.tags(name, "5")[f"epcache.artifact.{AVX2}.bulk"] == addresses[1]
    assert len([each for each in deliveries(server) if each["subject"].startswith(name)]) == 8  # none for a tag

    before, keys = mlflow.tags(name, "5"), [address.split("/")[-2] for address in addresses]
    for key in keys:
        disprove(server.data, {"key": key})
    for key, left in zip(keys, ([], [addresses[0]]), strict=True):
        eventually(lambda: not deliveries(server, status="pending", hook="mlflow"), "MLflow is told")
        tags = mlflow.tags(name, "5")
        assert (tags["epcache.status"], tags["epcache.error"].partition(":")[0]) == ("failed", "disproved")
        assert [each for each in tags.values() if each in addresses] == left
        ok(server.http.post(f"/v1/artifacts/{key}/reinstate"))
    eventually(lambda: mlflow.tags(name, "5") == before, "the tags are back")


def test_a_name_that_mlflow_refuses_is_not_blamed_on_the_credentials(site):
    host = site.mlflow.ready().url.replace("http://127.0.0.1", "localhost")
    body = json.dumps({"entity": "model_version", "action": "created", "data": {"name": "m", "version": "1"}}).encode()
    sent = only(site.server.http.post("/v1/hooks/by-name", content=body, headers=signed(body, names=MLFLOW_HEADERS)))
    detail = ended(site.server, "failed", id=sent["id"])["problem"]["detail"]
    assert [word in detail for word in (f"the name {host}", "--allowed-hosts", "credentials")] == [True, True, False]


def test_the_server_has_loaded_no_model_library(site):
    ended(site.server, "failed", id=announce(site.server, "absent", "1", SECOND)["id"])
    loaded = [each.path for each in psutil.Process(site.server.process.pid).memory_maps()]
    assert [path for path in loaded if re.search("/(onnx|onnxruntime|openvino)/", path)] == []
