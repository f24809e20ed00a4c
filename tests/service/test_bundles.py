"""Folders through the command and the HTTP API."""

import json
import subprocess
from pathlib import Path

import pytest

from epcache_client import Client, Problem, ResolveRequest
from support import disproofs, models
from support.folders import Folder, tree, untarred
from support.servers import AVX2, EPCACHE, epcache, epcache_json, eventually, ok, refused, sha256, step_of

FOLDER = Folder()
QUICK = {"target": AVX2, "verify": "load"}


def post(server, files, headers=None, **query):
    return server.http.post("/v1/bundles", content=models.tar(files), params=QUICK | query, headers=headers)


def states(bundle):
    return {path: each["cache"] for path, each in bundle["models"].items()}


def test_folder_in_folder_out_and_a_change_compiles_only_what_it_affects(server, tmp_path):
    folder = Folder()
    source = folder.saved(tmp_path / "source")
    out = source / "out"
    command = ("compile", source, "-o", out, "--target", AVX2, "--dim", "beams=2", "--dim", "encoder.onnx:batch=2")

    first = epcache_json(*command, "--data-dir", server.data)
    assert [each["report"]["proof"]["verified"] for each in first["models"].values()] == ["outputs"] * 2
    assert states(first) == {"encoder.onnx": "miss", "onnx/decoder.onnx": "miss"}
    assert "(hit)" in epcache(*command, server=server.url).stdout
    assert server.compile(folder.sources["encoder.onnx"], dim="batch=2")["cache"] == "hit"

    folder.sources["encoder.onnx"], folder.plain["tokenizer.json"] = models.dense(), b"{}"
    models.saved(folder.sources["encoder.onnx"], source / "encoder.onnx")
    models.saved(b"{}", source / "tokenizer.json")
    second = epcache_json(*command, server=server.url)
    assert states(second) == {"encoder.onnx": "miss", "onnx/decoder.onnx": "hit"}
    assert {path: sha256(content) for path, content in tree(out).items()} == {
        file["name"]: file["sha256"] for file in second["files"]
    }
    folder.assert_is_ready(out)
    index = json.loads((out / "epcache.json").read_text())
    assert {path: each["key"] for path, each in index["models"].items()} == {
        path: each["key"] for path, each in second["models"].items()
    }
    assert "own source" in epcache("compile", source, "-o", source, server=server.url, status=1).stderr
    assert "is one model" in epcache("compile", out / "encoder.onnx", "--keep-failed", status=1).stderr


@pytest.mark.usefixtures("slow_steps")
def test_the_command_compiles_models_at_once_and_leaves_nothing_when_it_is_stopped(server, tmp_path):
    source = Folder().saved(tmp_path / "source")
    command = [EPCACHE, "compile", source, "-o", tmp_path / "out", "--verify", "load", "--data-dir", server.data]
    with subprocess.Popen(command) as process:
        first = step_of(process.pid, "compile")
        first.suspend()
        eventually(
            lambda: "compile" in " ".join(c.name() for c in first.parent().children() if c != first),
            "another",
            pause=0.05,
        )
        process.terminate()
    assert (process.returncode, first.is_running(), list(tmp_path.iterdir())) == (143, False, [source])


def test_an_archive_and_its_digests_give_one_bundle(server, tmp_path):
    pending = ok(post(server, FOLDER.files, wait=False), 202)
    server.finished(pending)
    assert pending["key"] in [each["key"] for each in ok(server.http.get("/v1/bundles"))["bundles"]]
    bundle = ok(server.http.get(pending["bundle"]))
    assert (bundle["key"], set(states(bundle).values())) == (pending["key"], {"miss"})

    files = {file["name"]: server.http.get(file["url"]).content for file in bundle["files"]}
    assert [sha256(each) for each in files.values()] == [file["sha256"] for file in bundle["files"]]
    assert untarred(server.http.get(bundle["tar"]).content) == files
    assert untarred(post(server, FOLDER.files, {"Accept": "application/x-tar"}).content) == files
    assert server.http.get(f"{bundle['url']}/files/onnx/decoder.onnx").content == files["onnx/decoder.onnx"]
    refused(server.http.get(f"{bundle['url']}/files/onnx/decoder.onnx_data"), "not_found")
    digests = {path: sha256(content) for path, content in FOLDER.files.items()}
    again = ok(server.http.post("/v1/bundles", content=json.dumps({"folder": digests, **QUICK})))
    assert (again["key"], again["cache"], again["files"]) == (bundle["key"], "hit", bundle["files"])
    lacking = server.http.post("/v1/bundles", json={"folder": digests | {"new.txt": "0" * 64}, **QUICK})
    assert refused(lacking, "missing_uploads")["missing"] == ["0" * 64]

    self_tests = {"encoder.self-test.zip", "onnx/decoder.self-test.zip"}
    embedded = untarred(post(server, FOLDER.files, {"Accept": "application/x-tar"}, embed=True).content)
    assert set(embedded) == {"epcache.json", *FOLDER.plain, *FOLDER.sources, *self_tests}
    for name, saved in {"apart": files, "embedded": embedded}.items():
        for path, content in saved.items():
            models.saved(content, tmp_path / name / path)
    FOLDER.assert_is_ready(tmp_path / "apart", tmp_path / "embedded")
    refused(server.post(models.tar(FOLDER.files)), "ambiguous_model")


def test_a_model_that_fails_is_named_or_carried_over(server, tmp_path):
    unknown = models.model(
        [models.node("Mystery", ["x", "w"], ["y"], domain="acme")], [models.weight("w")], domains=["acme"]
    )
    broken = dict(zip(("odd/m.onnx", "odd/weights.bin"), models.split(unknown), strict=True))
    files = FOLDER.files | broken
    problem = refused(post(server, files), "bundle_failed", "1 of 3", "'odd/m.onnx'", "Mystery", "keep_failed")
    assert [(each["path"], each["code"]) for each in problem["failures"]] == [("odd/m.onnx", "unknown_operator")]

    source = FOLDER.saved(tmp_path / "source")
    for path, content in broken.items():
        models.saved(content, source / path)
    command = ("compile", source, "-o", tmp_path / "out", "--target", AVX2, "--verify", "load", "--require", "load")
    assert "'odd/m.onnx'" in epcache(*command, "--data-dir", server.data, status=1).stderr
    assert list(tmp_path.iterdir()) == [source]

    printed = epcache(*command, "--keep-failed", "--exclude", "decoder*", server=server.url)
    assert "odd/m.onnx is carried over" in printed.stderr
    saved = tree(tmp_path / "out")
    assert [path for path in files if saved[path] != files[path]] == ["encoder.onnx"]
    index = json.loads(saved["epcache.json"])["models"]
    assert [path for path, each in index.items() if each is None] == ["odd/m.onnx", "onnx/decoder.onnx"]
    again = ok(post(server, files, keep_failed=True, exclude="decoder*", require="load", wait=False))
    assert (list(again["failed"]), again["excluded"]) == (["odd/m.onnx"], ["onnx/decoder.onnx"])


@pytest.mark.parametrize(
    ("body", "query", "code", "named"),
    [
        (FOLDER.files["encoder.onnx"], {}, "invalid_request", "/v1/compile"),
        (b"", {}, "invalid_request", "not a tar or zip"),
        (b'{"folder": {}}', {}, "invalid_request", "folder"),
        (b'{"folder": {"m.onnx": "%s"}, "name": "a"}' % (b"0" * 64), {}, "invalid_request", "keep their paths"),
        (b'{"folder": {"m.onnx": "%s"}}' % (b"0" * 64), {"embed": True}, "invalid_request", "not in the query"),
        (models.tar({"a.txt": b""}), {}, "no_model", "'a.txt'"),
        (models.tar(FOLDER.files), {"target": "nowhere"}, "unknown_target", "nowhere"),
        (models.tar(FOLDER.files), {"dim": "bach=1"}, "unknown_dimension", "'batch', 'beams'"),
        (models.tar(FOLDER.files), {"samples": "none"}, "invalid_samples", "'none'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_with_its_cause(server, body, query, code, named):
    refused(server.http.post("/v1/bundles", content=body, params=query), code, named)


def test_a_named_bundle_is_pulled_and_follows_its_alias(server, tmp_path):
    source, place = FOLDER.saved(tmp_path / "source"), {"server": server.url}
    models.saved(b"large", source / "model.safetensors")
    flags = ("--alias", "prod", "--verify", "load", "--omit", "*.safetensors")
    version = epcache_json("model", "push", source, "speech:1", *flags, **place)
    assert {file["name"] for file in version["files"]} == set(FOLDER.files)

    pulled = epcache_json("pull", "speech:prod", "--target", AVX2, "-o", tmp_path / "pulled", **place)
    assert (pulled["version"], set(pulled["models"])) == ("speech:1", set(FOLDER.sources))
    slim = [Path(EPCACHE).with_name("epcache-client"), "pull", "speech", "--target", AVX2, "--server", server.url]
    subprocess.run([*slim, "-o", tmp_path / "slim"], check=True, capture_output=True)
    assert tree(tmp_path / "slim") == tree(tmp_path / "pulled") != {}

    with Client(server.url) as client:
        assert tree(client.save(client.model("speech"), tmp_path / "back")) == FOLDER.files
        with pytest.raises(Problem, match="other files"):
            client.push(source, "speech:1")
        client.push(source, "speech:2", aliases=["prod"], verify="load", include="encoder.onnx")
        found = client.resolve(ResolveRequest(model="speech:prod", target=AVX2))
    assert (found.version, found.excluded, found.cache) == ("speech:2", ["onnx/decoder.onnx"], "hit")
    refused(server.http.put("/v1/models/speech:3", json={"folder": {"a": "b"}}), "invalid_request", "valid. folder.a")


def test_a_bundle_is_pinned_evicted_and_repaired_as_a_whole(start_server, tmp_path):
    server, folder = start_server(), Folder()
    bundle = ok(post(server, folder.files))
    parts, data = [each["key"] for each in bundle["models"].values()], ("--data-dir", server.data)

    server.blob(sha256(folder.plain["tokenizer.json"])).write_bytes(b"damaged")
    refused(server.http.get(bundle["url"]), "not_found")
    assert ok(post(server, folder.files))["files"] == bundle["files"]

    epcache("bundle", "pin", bundle["key"], server=server.url)
    refused(server.http.delete(f"/v1/artifacts/{parts[0]}"), "pinned", bundle["key"])
    refused(server.http.delete(bundle["url"]), "pinned")
    assert epcache_json("gc", *data, max_store_size="1")["evicted"] == []
    assert [each["bundles"] for each in ok(server.http.get("/v1/artifacts"))["artifacts"]] == [[bundle["key"]]] * 2
    (listed,) = epcache_json("bundle", "list", *data)["bundles"]
    assert (listed["pinned"], listed["artifacts"]) == (True, sorted(parts))

    # A token that only reads gets a hit, but cannot make a bundle that would show it other stored files.
    tokens = {scope: epcache_json("token", "create", "--scope", scope, *data)["token"] for scope in ("read", "admin")}
    server.http.headers["Authorization"] = f"Bearer {tokens['read']}"
    digests = {path: sha256(content) for path, content in folder.files.items()}
    eventually(lambda: post(server, folder.files).status_code == 403, "the server knows the tokens")
    assert ok(server.http.post("/v1/bundles", json={"folder": digests, **QUICK}))["cache"] == "hit"
    prying = {"folder": digests | {"weights.txt": digests["onnx/decoder.onnx_data"]}, **QUICK}
    refused(server.http.post("/v1/bundles", json=prying), "forbidden")
    server.http.headers["Authorization"] = f"Bearer {tokens['admin']}"

    disproofs.disprove(server.data, {"key": parts[0]})
    refused(server.http.get(bundle["tar"]), "disproved")
    server.http.delete(f"{bundle['url']}/pin").raise_for_status()
    evicted = epcache_json("gc", *data, max_store_size="1")["evicted"]
    assert {each["key"] for each in evicted} == {bundle["key"], *parts}
    assert server.stored() == set()


def test_a_bundle_on_postgres_and_s3_is_put_together_with_nobody_waiting(fleet, tmp_path):
    api = fleet.server()
    fleet.worker().ready()
    pending = ok(post(api, FOLDER.files, wait=False), 202)
    api.finished(pending)
    api.process.terminate()
    api = fleet.server("later")
    eventually(lambda: ok(api.http.get("/v1/bundles"))["bundles"], "the housekeeping has put it together")
    with Client(api.url) as client:
        FOLDER.assert_is_ready(client.save(client.bundle(pending["key"]), tmp_path / "out"))
        client.delete_bundle(pending["key"])
        assert list(client.artifacts()) == []
