"""An OCI registry's tags follow a disproof, a repair and a reinstatement."""

import contextlib
import json

import pytest

from support import models
from support.disproofs import DETAIL, disprove, repair
from support.infrastructure import free_ports
from support.registries import SECRET, Distribution, deliveries
from support.servers import AVX2, Server, eventually, ok, sha256

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
TITLE = "org.opencontainers.image.title"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A server, a registry that lets it delete, and one that does not."""
    folder, (port, *ports) = tmp_path_factory.mktemp("withdrawals"), free_ports(3)
    registries, hooks = {}, {}
    with contextlib.ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        for name, own_port in zip(("deleting", "keeping"), ports, strict=True):
            endpoint = {"name": "epcache", "url": f"http://127.0.0.1:{port}/v1/hooks/{name}"}
            endpoint["headers"] = {"Authorization": [f"Bearer {SECRET}"]}
            patch.setenv("REGISTRY_STORAGE_DELETE_ENABLED", json.dumps(name == "deleting"))
            started = Distribution(folder / name, own_port, f"notifications: {json.dumps({'endpoints': [endpoint]})}")
            registries[name] = stack.enter_context(contextlib.closing(started))
            rule = {"match": "*", "targets": [AVX2], "verify": "load", "bundle": name == "keeping"}
            hooks[name] = {"kind": "oci", "url": started.url, "secret": SECRET, "rules": [rule]}
        server = stack.enter_context(Server(folder / "server", port, hooks=hooks))
        yield server, {name: each.ready().http for name, each in registries.items()}


def push(registry, repository, tags, source):
    def blob(content):
        upload, digest = registry.post(f"/v2/{repository}/blobs/uploads/"), f"sha256:{sha256(content)}"
        registry.put(f"{upload.headers['location']}&digest={digest}", content=content).raise_for_status()
        return {"mediaType": "application/octet-stream", "digest": digest, "size": len(content)}

    layer = blob(source.SerializeToString()) | {"annotations": {TITLE: "model.onnx"}}
    manifest = {"schemaVersion": 2, "mediaType": MANIFEST, "config": blob(b"{}"), "layers": [layer]}
    for tag in tags:
        sent = registry.put(f"/v2/{repository}/manifests/{tag}", json=manifest, headers={"Content-Type": MANIFEST})
        sent.raise_for_status()


def files_at(registry, repository, tag):
    """The digest of each file of the tag's result, by its name."""
    found = registry.get(f"/v2/{repository}/manifests/{tag}-{AVX2}", headers={"Accept": MANIFEST}).json()
    return {each["annotations"][TITLE]: each["digest"].removeprefix("sha256:") for each in found.get("layers", [])}


def settle(server):
    eventually(lambda: not deliveries(server, status="pending"), "the deliveries end")
    assert deliveries(server, status="failed") == []


def test_the_tags_of_a_wrong_result_are_deleted_and_then_get_its_repair(site):
    server, registry, source, tags = site[0], site[1]["deleting"], models.dense(), ["1", "latest", "taken"]
    push(registry, "m", tags, source)
    eventually(lambda: all(files_at(registry, "m", tag) for tag in tags), "the results are pushed", 90)
    push(registry, "m", [f"taken-{AVX2}"], other := models.dense())
    wrong, right = (server.compile(each, verify="load") for each in (source, other))
    foreign = files_at(registry, "m", "taken")

    disprove(server.data, wrong)
    settle(server)
    assert [files_at(registry, "m", tag) for tag in tags] == [{}, {}, foreign]

    repair(server.data, wrong, right)
    settle(server)
    repaired = {file["name"]: file["sha256"] for file in (*right["files"], right["self_test"])}
    assert [files_at(registry, "m", tag) for tag in tags] == [repaired, repaired, foreign]


def test_a_tag_that_cannot_be_deleted_has_a_notice_until_its_bundle_is_reinstated(site):
    server, registry, source = site[0], site[1]["keeping"], models.dense()
    push(registry, "folder", ["1"], source)
    before = eventually(lambda: files_at(registry, "folder", "1"), "the result is pushed", 90)
    answer = server.compile(source, verify="load")
    disprove(server.data, answer)
    eventually(lambda: files_at(registry, "folder", "1") != before, "the tag moves", 90)
    ((name, digest),) = files_at(registry, "folder", "1").items()
    assert (name, DETAIL in registry.get(f"/v2/folder/blobs/sha256:{digest}").text) == ("DISPROVED.txt", True)

    ok(server.http.post(f"{answer['manifest']}/reinstate"))
    settle(server)
    assert files_at(registry, "folder", "1") == before
