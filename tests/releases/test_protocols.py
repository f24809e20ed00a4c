"""The stock clients of the Hub and of OCI registries download named models, and Windows ML's catalogue lists them."""

import contextlib
import errno
import json
import os
import re
import subprocess
from pathlib import Path

import httpx
import pytest
from huggingface_hub import HfApi, hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, RevisionNotFoundError

from epcache.app import snapshots
from epcache.app.local_builds import LocalSubmitter
from epcache.app.service import Service
from epcache.config.settings import load_settings
from epcache.store.namespace.snapshots import SnapshotDigests
from support import models, stock
from support.disproofs import disprove, repair
from support.fleets import bearer, build, push
from support.folders import Folder, tree
from support.infrastructure import program
from support.servers import AVX2, ok, refused, sha256

PROD = f"prod--{AVX2}"
LARGE = 640
"""A layer of this width gives a blob of more than a MiB."""


def release(store, name, source, **fields):
    ok(push(store.http, name, source, aliases=["prod"], **fields))
    return build(store.http, name)


def counts(store):
    figures = ok(store.http.get("/v1/overview"))
    return figures["hits"], figures["misses"]


@pytest.fixture(scope="module")
def kit(on_sqlite):
    folder = Folder()
    folder.files["copy/tokenizer.json"] = folder.plain["copy/tokenizer.json"] = folder.plain["tokenizer.json"]
    for data in folder.files.values():
        on_sqlite.http.put(f"/v1/uploads/{sha256(data)}", content=data)
    version = {"folder": {path: sha256(data) for path, data in folder.files.items()}, "aliases": ["prod"]}
    ok(on_sqlite.http.put("/v1/models/team/Speech:1", json=version | {"verify": "load"}))
    build(on_sqlite.http, "team/Speech:1")
    return folder


def from_hub(store, folder, name, revision=PROD, file=None, **how):
    how = {"endpoint": f"{store.url}/hf", "token": store.device, "cache_dir": folder, "revision": revision} | how
    return Path(hf_hub_download(name, file, **how) if file else snapshot_download(name, **how))


def test_the_hubs_client_follows_an_alias_and_a_repair(on_sqlite, tmp_path):
    store, sources = on_sqlite, [models.with_cpu_only_operator(), models.dense()]
    release(store, "hub/one:1", sources[0])
    hits, misses = counts(store)
    first = from_hub(store, tmp_path, "hub/one")
    assert from_hub(store, tmp_path, "hub/one", f"1--{AVX2}") == from_hub(store, tmp_path, "hub/one") == first
    assert counts(store) == (hits + 1, misses)
    stock.assert_runs_like(sources[0], models.feed(), first / "model.onnx")

    result = release(store, "hub/one:2", sources[1])
    second = from_hub(store, tmp_path, "hub/one")
    index = json.loads(from_hub(store, tmp_path, "hub/one", file="model.epcache.json").read_text())
    assert (second != first, index["version"], index["key"]) == (True, "hub/one:2", result["key"])
    assert sorted(tree(second)) == sorted([*(each["name"] for each in index["files"]), "model.epcache.json"])
    with pytest.raises(RevisionNotFoundError, match="this token may not have them"):
        from_hub(store, tmp_path / "other", "hub/one", first.name)

    disprove(store.server.data, result)
    for revision in (PROD, second.name):
        with pytest.raises(RevisionNotFoundError):
            from_hub(store, tmp_path if revision == PROD else tmp_path / "other", "hub/one", revision)
    repair(store.server.data, result, build(store.http, "hub/one:1"))
    assert from_hub(store, tmp_path, "hub/one") not in (first, second)


def test_the_hubs_client_gets_a_bundle_and_is_told_what_is_built(on_sqlite, kit, tmp_path):
    store, name = on_sqlite, "team/Speech"
    kit.assert_is_ready(folder := from_hub(store, tmp_path / "cache", name, local_dir=tmp_path / "plain"))
    api = HfApi(f"{store.url}/hf", store.read)
    listed = set(api.list_repo_files(name, revision=PROD))
    assert listed == {path for path in tree(folder) if not path.startswith(".cache")}
    assert {each.path for each in api.list_repo_tree(name, revision=PROD)} == {path.split("/")[0] for path in listed}

    jobs, (hits, misses) = ok(store.http.get("/v1/jobs")), counts(store)
    for revision, said in {"prod--openvino-cpu-sse41": "not built for", "prod": "Add the target"}.items():
        with pytest.raises(RevisionNotFoundError, match=f"{said}.*These are built: '{PROD}'"):
            from_hub(store, tmp_path, name, revision, "encoder.onnx", token=store.admin)
    with pytest.raises(RevisionNotFoundError, match=f"'main' is not TAG--TARGET. These are built: 'latest--{AVX2}'"):
        from_hub(store, tmp_path, name, None, token=store.read)
    assert (ok(store.http.get("/v1/jobs")), counts(store)) == (jobs, (hits, misses + 3))
    with pytest.raises(EntryNotFoundError, match=r"only .*'encoder\.onnx'"):
        from_hub(store, tmp_path, name, file="é\u2028.onnx")
    with pytest.raises(HfHubHTTPError, match="Send a token"):
        api.model_info(name, revision=PROD, token=False)
    with pytest.raises(HfHubHTTPError, match="only what an alias"):
        api.model_info(name, revision=f"latest--{AVX2}", token=store.device)
    with pytest.raises(RevisionNotFoundError, match="no model named"):
        api.model_info(name, revision=PROD, token=store.token("read", "--namespace", "other"))


def test_a_download_resumes_and_a_tag_may_have_the_separator(on_sqlite):
    http = on_sqlite.http
    ok(push(http, "a/resolve/tree:rc--1", models.dense()))
    blob = build(http, "a/resolve/tree:rc--1")["files"][1]
    for revision in (f"rc--1--{AVX2}", f"rc--1--{AVX2}--default"):
        url = f"/hf/a/resolve/tree/resolve/{revision}/{blob['name']}"
        whole, rest = http.get(url), http.get(url, headers={"Range": "bytes=10-"})
        assert (sha256(whole.content), rest.status_code, rest.content) == (blob["sha256"], 206, whole.content[10:])
        assert (
            ok(http.get(f"/hf/api/models/a/resolve/tree/revision/{revision}"))["sha"] == whole.headers["x-repo-commit"]
        )
    assert {http.get(url + "a" * length).status_code for length in range(1880, 1920)} == {404}


def test_a_full_disk_holds_up_no_download(on_sqlite, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    release(on_sqlite, "cramped:1", models.dense())
    monkeypatch.setattr(SnapshotDigests, "note", full)
    monkeypatch.setattr(snapshots, "_MAX_KEPT", 4)  # so that the forms are put together again
    with contextlib.closing(Service(load_settings(None, data_dir=on_sqlite.server.data))) as service:
        submitter, recent = LocalSubmitter(service, print), snapshots.RecentSnapshots()
        found = snapshots.Snapshots(submitter, service.cache("default"), recent, None, is_device=True)
        snapshot = found.by_revision("cramped", PROD)
        assert found.by_revision("cramped", found.note_commit(snapshot)) == snapshot
        for form in ("files", "image"):
            for digest, content in found.layout(snapshot, form, may_hash=True).by_digest.items():
                assert found.by_digest("cramped", digest) == (snapshot, content)


class Registry:
    def __init__(self, store, home):
        self.host, self.home, self.token = store.url.removeprefix("http://"), home, store.device

    def run(self, name, *arguments, status=0, **how):
        variables = {"HOME": str(self.home), "PATH": os.environ["PATH"], "REGISTRY_AUTH_FILE": f"{self.home}/auth.json"}
        command = [program(name, "Debian or conda-forge"), *map(str, arguments)]
        done = subprocess.run(command, env=variables, cwd=self.home, capture_output=True, text=True, **how)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    def oras(self, command, reference, *more, **how):
        return self.run("oras", *command.split(), "--plain-http", f"{self.host}/{reference}", *more, **how)

    def log_in(self):
        login = ("login", self.host, "--username", "any", "--password-stdin")
        self.run("oras", *login, "--plain-http", input=self.token)
        self.run("skopeo", *login, "--tls-verify=false", input=self.token)

    def copy(self, reference, folder, *flags):
        copy = ("--insecure-policy", *flags, "copy", "--src-tls-verify=false")
        self.run("skopeo", *copy, f"docker://{self.host}/{reference}", f"oci:{folder}:pulled")

    def mounted(self, reference, folder, *flags):
        """The files of an image, as a container runtime unpacks them."""
        self.copy(reference, folder, *flags)
        self.run("umoci", "raw", "unpack", "--rootless", "--image", f"{folder}:pulled", f"{folder}-root")
        return self.home / f"{folder}-root"


def test_oras_and_skopeo_pull_files_and_an_image(store, tmp_path):
    source, registry = models.dense(width=LARGE), Registry(store, tmp_path)
    result = release(store, "pulled:1", source)
    assert "credential" in registry.oras("pull", f"pulled:{PROD}", status=1)
    registry.log_in()
    blobs, (hits, _) = store.site.blobs(), counts(store)

    registry.oras("pull", f"pulled:{PROD}", "-o", "files")
    registry.copy(f"pulled:{PROD}", "artifact")
    image = registry.mounted(f"pulled:{PROD}--image", "image", "--override-arch", "arm64")
    assert tree(image) == tree(tmp_path / "files")
    stock.assert_runs_like(source, models.feed(width=LARGE), image / "model.onnx")
    assert (store.site.blobs(), counts(store)[0]) == (blobs, hits + 3)
    assert registry.oras("repo tags", "pulled").split() == [PROD, f"{PROD}--image"]
    missing = ("inspect", "--tls-verify=false", f"docker://{registry.host}/pulled:prod--openvino-cpu-sse41")
    assert f"These are built: '{PROD}'" in registry.run("skopeo", *missing, status=1)

    device, blob = {"headers": bearer(store.device)}, f"/v2/pulled/blobs/sha256:{result['files'][1]['sha256']}"
    assert store.http.head(blob, **device).status_code == 200
    ok(push(store.http, "pulled:2", models.dense()))
    secret = ok(store.http.get("/v1/models/pulled:2"))["source"]["model"]
    ok(store.http.put("/v1/aliases/pulled:prod", json={"version": "2"}))
    for url in (blob, f"/v2/pulled/blobs/sha256:{secret}", "/v2/pulled/blobs/md5:0"):
        assert ok(store.http.get(url, **device), 404)["errors"][0]["code"] == "BLOB_UNKNOWN"
    assert store.http.head(blob).status_code == 200
    assert ok(store.http.put(f"/v2/pulled/manifests/{PROD}"), 405)["errors"][0]["code"] == "UNSUPPORTED"


def test_a_bundle_is_pulled_by_its_name_in_small_letters_until_it_is_disproved(on_sqlite, kit, tmp_path):
    registry, http = Registry(on_sqlite, tmp_path), on_sqlite.http
    registry.log_in()
    registry.oras("pull", f"team/speech:{PROD}", "-o", "files")
    kit.assert_is_ready(tmp_path / "files", registry.mounted(f"team/speech:{PROD}--image", "image"))
    page = http.get("/v2/team/speech/tags/list", params={"n": 3})
    rest = ok(http.get(httpx.URL(str(page.url)).join(page.links["next"]["url"])))["tags"]
    assert (page.json()["tags"][0], rest) == (f"latest--{AVX2}", [f"{PROD}--image"])

    wrong = release(on_sqlite, "wrong:1", models.dense())
    manifest = http.get(f"/v2/wrong/manifests/{PROD}")
    digests = [manifest.headers["docker-content-digest"], manifest.json()["layers"][0]["digest"]]
    urls = [f"/v2/wrong/manifests/{PROD}", f"/v2/wrong/manifests/{digests[0]}", f"/v2/wrong/blobs/{digests[1]}"]
    assert [http.get(url).status_code for url in urls] == [200] * 3
    disprove(on_sqlite.server.data, wrong)
    assert [http.get(url).status_code for url in urls] == [404] * 3


def test_windows_mls_catalogue(on_sqlite, kit):
    store, whose = on_sqlite, {"publisher": "Acme", "license": "MIT", "license_uri": "https://acme.example/a b"}
    release(store, "listed:1.0", models.dense(), **whose)
    ok(push(store.http, "listed:2.0", models.dense()))
    refused(push(store.http, "listed:3", models.dense(), license_uri="LICENSE.txt"), "invalid_request", "https://")

    def catalogue(token, **query):
        return store.http.get("/v1/catalogs/windows-ml", params={"target": AVX2} | query, headers=bearer(token))

    listed = {each["name"]: each for each in ok(catalogue(store.device))["models"]}
    assert [name for name in listed if not name.endswith(":prod")] == []
    assert len({each["id"] for each in listed.values()}) == len(listed)
    named, unnamed = listed["listed:prod"], listed["team/Speech:prod"]
    assert [named[key] for key in ("version", "publisher", "license", "licenseUri", "executionProviders")] == [
        *("1.0", "Acme", "MIT", "https://acme.example/a%20b"),
        [{"name": stock.OPENVINO}],
    ]
    assert (unnamed["publisher"], unnamed["license"]) == ("default", "NOASSERTION")
    for entry in (named, unnamed):
        assert all(re.fullmatch(r"http://[!-~]+", each["uri"]) for each in (entry, *entry["files"]))
        contents = [store.http.get(each["uri"], headers=bearer(store.device)).content for each in entry["files"]]
        assert list(map(sha256, contents)) == [each["sha256"] for each in entry["files"]]
        assert sum(map(len, contents)) == entry["modelSizeBytes"]

    names = {each["name"] for each in ok(catalogue(store.read))["models"]}
    assert ("team/Speech" in names, "listed" in names) == (True, False)
    assert [each["name"] for each in ok(catalogue(store.read, model="listed:1.0"))["models"]] == ["listed:1.0"]
    refused(catalogue(store.read, model="listed"), "not_built", "built for no target")
    refused(catalogue(store.device, model="listed:2.0"), "forbidden")
    refused(catalogue(store.device, target="nothing"), "unknown_target")
