"""An artifact that was shown to be wrong is never served again, and the finding outlives it."""

import contextlib
import sqlite3

import pytest

from epcache_client import Client, Problem
from epcache_client.http.cache_client import again_if_lost
from epcache_client.protocol.builds import AcceptedJob, CompileResult, Job
from epcache_client.protocol.reports import Repair
from support import models
from support.disproofs import DETAIL, cache_in, check_copy, disproof_of, disprove, repair
from support.servers import AVX2, epcache, epcache_json, ok, refused, sha256

KEY = "a" * 64
REPAIR = Repair(node="n", output="y", operator="Tanh", error="NaN", action="kept_on_cpu")


def stored(cache, tmp_path, content):
    """Returns the digest of a new blob that only an upload holds."""
    with cache.store.task() as task:
        cache.files.put_upload(task, sha256(content), models.saved(content, tmp_path / sha256(content)))
    return sha256(content)


def test_it_is_no_hit_and_no_download_and_says_so_everywhere(server):
    source = models.dense()
    accepted = server.submit(source)
    answer = server.finished(accepted)["result"]
    embedded = server.compile(source, embed=True)
    build = {"model": sha256(source.SerializeToString()), "target": AVX2}
    assert ok(server.http.post("/v1/builds", json=build))["cache"] == "hit"
    sent = server.http.get(answer["files"][0]["url"])
    assert sent.headers["cache-control"] == "no-cache"
    assert check_copy(server, answer).status_code == 204

    disprove(server.data, answer)
    for each in (answer, embedded):
        for url in (each["tar"], *(file["url"] for file in each["files"])):
            response = server.http.get(url, headers={"If-None-Match": sent.headers["etag"]})
            refused(response, "disproved", DETAIL, status=410)
            assert response.headers["cache-control"] == "no-store"
        refused(check_copy(server, each), "disproved", DETAIL)
    refused(server.http.post(f"{answer['manifest']}/check"), "disproved")

    manifest = server.manifest(answer)
    assert (manifest["disproved"], manifest["proofs"], manifest["report"]["proof"]["verified"]) == (True, [], "none")
    assert [each["detail"] for each in manifest["disproofs"]] == [DETAIL]
    assert ok(server.http.get("/v1/artifacts", params={"search": answer["key"]}))["artifacts"][0]["disproved"]
    lines = epcache("artifact", "list", "--server", server.url).stdout.splitlines()
    assert ["disproved" in line for line in lines if answer["key"] in line] == [True]

    job = ok(server.http.get(accepted["url"]))
    assert ok(server.http.get("/v1/jobs", params={"search": job["id"]}))["jobs"] == [job]
    assert job["results"] == [job["result"]]
    assert (job["result"]["disproved"], job["result"]["report"]["proof"]["verified"]) == (True, "none")
    with pytest.raises(Problem, match="withdrawn"):
        AcceptedJob.model_validate(accepted).adopt(Job.model_validate(job))
    server.finished(ok(server.http.post("/v1/builds?wait=false", json=build), 202))


def test_a_client_that_meets_it_in_a_download_asks_again(server, tmp_path):
    wrong, right = (server.compile(models.dense()) for _ in range(2))
    disprove(server.data, wrong)
    answers = iter([wrong, right])
    with Client(server.url) as client:
        saved = again_if_lost(lambda: client.save(CompileResult.model_validate(next(answers)), tmp_path))
    assert sha256(saved.read_bytes()) == right["files"][0]["sha256"]


def test_only_the_files_that_were_wrong_are_withdrawn_and_that_outlives_them(server):
    answer = server.compile(models.dense())
    key, (model, blob) = answer["key"], (file["sha256"] for file in answer["files"])
    with cache_in(server.data) as cache:
        before = cache.manifest(key)
        cache.disproofs.disprove(key, disproof_of([KEY, blob]), {})
        assert (cache.manifest(key), check_copy(server, answer).status_code) == (before, 204)
        cache.disproofs.disprove(key, disproof_of([model, blob]), {})
        cache.artifacts.amend(before)
        assert cache.manifest(key).disproved

        server.http.delete(answer["manifest"])
        for number in range(25):
            cache.disproofs.disprove(key, disproof_of([KEY], str(number)), {})
        assert [each.detail for each in cache.disproofs.get(key).disproofs] == list(map(str, range(5, 25)))
    refused(check_copy(server, answer), "disproved", DETAIL)


def test_the_files_that_were_withdrawn_are_never_published_again_but_a_repair_is(server):
    wrong, right = (server.compile(models.dense()) for _ in range(2))
    with cache_in(server.data) as cache:
        before = cache.manifest(wrong["key"])
        disprove(server.data, wrong)
        with pytest.raises(Problem, match="same files as before") as raised:
            cache.artifacts.publish([before], {before.key: None})
    assert (raised.value.code, server.manifest(wrong)["disproved"]) == ("output_mismatch", True)

    repair(server.data, wrong, right)
    assert check_copy(server, right | {"key": wrong["key"]}).status_code == 204
    refused(check_copy(server, wrong), "disproved", DETAIL)


def test_open_samples_are_held_until_a_repair_answers_them(tmp_path):
    with cache_in(tmp_path / "data") as cache:
        assert cache.disproofs.get(KEY) == ([], [], [], False)
        shared, own = stored(cache, tmp_path, b"shared"), stored(cache, tmp_path, b"own")
        first, second = {"a.npz": shared, "b.npz": own}, {"a.npz": shared}
        cache.disproofs.disprove(KEY, disproof := disproof_of([KEY]), first)
        for samples in (second, first, {}):
            cache.disproofs.keep_samples(KEY, samples)
        cache.files.release_uploads([shared, own])
        epcache("gc", "--data-dir", tmp_path / "data")
        assert cache.disproofs.get(KEY) == ([disproof], [], [first, second], False)
        assert (cache.files.find_damage(shared), cache.files.find_damage(own)) == (None, None)

        cache.disproofs.save_repairs(KEY, [REPAIR], [first])
        assert cache.disproofs.get(KEY) == ([disproof], [REPAIR], [second], False)
        assert (cache.files.find_damage(shared), cache.files.find_damage(own)) == (None, "is missing")


def test_fsck_drops_damaged_samples_and_records(tmp_path):
    data = tmp_path / "data"
    with cache_in(data) as cache:
        digest = stored(cache, tmp_path, b"samples")
        for key in (KEY, "b" * 64):
            cache.disproofs.disprove(key, disproof_of([KEY]), {"a.npz": digest})
        (blob,) = data.glob(f"blobs/*/*/{digest}")
        blob.unlink()
        blob.write_bytes(b"damaged")
        with contextlib.closing(sqlite3.connect(data / "index.sqlite", isolation_level=None)) as index:
            index.execute("UPDATE disproofs SET record = '{' WHERE key != ?", [KEY])
        damage = epcache_json("fsck", "--data-dir", data)["damage"]
        assert [each["what"] for each in damage] == [f"blob {digest}", f"disproofs of {'b' * 64}"]
        findings = cache.disproofs.get(KEY)
        assert (len(findings.disproofs), findings.samples) == (1, [])
    assert epcache_json("fsck", "--dry-run", "--data-dir", data)["damage"] == []
