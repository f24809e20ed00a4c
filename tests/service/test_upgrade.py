"""What a release stored opens, whole, in this one."""

import contextlib
import json
import sqlite3
import subprocess
from pathlib import Path

import pytest

from epcache.domain.keys import PIPELINE_VERSION
from epcache.store.index import schema
from support import disproofs
from support.folders import untarred
from support.servers import Server, epcache_json, ok, refused, sha256

FIXTURES = sorted((Path(__file__).parents[1] / "fixtures").glob("store-*.tar.xz"))


def is_of(job, answer):
    return job["result"] and job["result"]["key"] == answer["key"]


def as_far_as(stored, now):
    """Without the fields that have been added since."""
    return (
        {name: as_far_as(each, now[name]) for name, each in stored.items()}
        if stored and isinstance(stored, dict)
        else now
    )


def test_every_format_has_a_fixture():
    migrations = Path(schema.__file__).with_name("migrations").glob("versions/v*.py")
    assert len(FIXTURES) == schema.FORMAT
    assert {file.name for file in FIXTURES} == {f"store-{file.stem[1:]}.tar.xz" for file in migrations}


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_all_that_was_stored_survives(fixture, tmp_path):
    subprocess.run(["tar", "xf", fixture], cwd=tmp_path, check=True)
    expected = json.loads((tmp_path / "data" / "expected.json").read_text())
    with Server(tmp_path) as server:
        server.http.headers["Authorization"] = f"Bearer {expected['token']}"
        for number, answer in enumerate(expected["answers"]):
            server.save(answer, tmp_path / str(number))
            assert server.manifest(answer)["report"]["proof"]["errors"] == answer["report"]["proof"]["errors"]
            is_older = server.manifest(answer)["pipeline"] < PIPELINE_VERSION
            assert server.manifest(answer)["predates_checks"] == is_older
            for url in (answer["tar"], answer["files"][0]["url"]):
                assert ("epcache-predates-checks" in server.http.head(url).headers) == is_older
        for name, bundle in expected.get("bundles", {}).items():
            saved = untarred(server.http.get(bundle["tar"]).content)
            assert [sha256(each) for each in saved.values()] == [file["sha256"] for file in bundle["files"]]
            assert [each["pinned"] for each in ok(server.http.get("/v1/bundles"))["bundles"]] == [True]
            assert set(ok(server.http.get(f"/v1/models/{name}"))["source"]["files"]) <= saved.keys()
        for name, defaults in expected.get("defaults", {}).items():
            assert defaults.items() <= ok(server.http.get(f"/v1/models/{name}"))["defaults"].items()
        for wrong in expected.get("disproved", []):
            refused(disproofs.check_copy(server, wrong), "disproved")
            (job,) = (each for each in ok(server.http.get("/v1/jobs"))["jobs"] if is_of(each, wrong))
            build = job["order"]["builds"][0] | {"options": {"no_such": "1"}}
            problem = refused(server.http.post("/v1/builds", json=build), "option_not_allowed")
            assert [each["detail"] for each in problem["faults"]] == [disproofs.DETAIL]
            ok(server.http.post(f"{wrong['manifest']}/reinstate"))
            assert disproofs.check_copy(server, wrong).status_code == 204
        assert [server.finished({"url": url})["status"] for url in expected["jobs"]] == ["succeeded"] * 2
        for path, listing in expected.get("listings", {}).items():
            ((kind, (stored,)),) = listing.items()
            now = ok(server.http.get(path))[kind][0]
            assert as_far_as(stored, now) == stored
        assert len(ok(server.http.get("/v1/jobs?search=avx2"))["jobs"]) >= 3
        if "listings" in expected:
            related = ok(server.http.get("/v1/artifacts?model=m:prod"))["artifacts"]
            assert [(each["key"], each["models"]) for each in related] == [(answer["key"], ["m:1"])]
        listed = ok(server.http.get("/v1/artifacts?search=avx2"))["artifacts"]
    assert [(each["key"], each["predates_checks"]) for each in listed if each["pinned"]] == [(answer["key"], is_older)]
    assert epcache_json("fsck", "--dry-run", "--data-dir", server.data)["artifacts"] == 3

    with contextlib.closing(sqlite3.connect(server.data / "index.sqlite")) as index, index:
        index.execute("UPDATE alembic_version SET version_num = '999'")
    assert epcache_json("gc", "--data-dir", server.data, status=1)["code"] == "newer_store"
