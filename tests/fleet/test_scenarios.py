"""One suite for a lone server on SQLite and a disk, and for a fleet on PostgreSQL and S3."""

import contextlib
import json
import os
import time

import httpx
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from prometheus_client.parser import text_string_to_metric_families

from epcache.api.recent_hits import CHECK_SECONDS
from epcache.config.settings import Settings
from epcache.store.index import schema
from epcache.store.index.tokens import Tokens
from epcache.store.store import open_database
from epcache_client import Client
from epcache_client.http.deltas.ranges import route_of
from epcache_client.http.transfers import PART_BYTES
from epcache_client.protocol.builds import BatchRequest, Build, File
from epcache_client.protocol.models import ResolveRequest
from support import models, stock
from support.disproofs import check_copy
from support.infrastructure import PASSWORD, SECRET_KEY, Site
from support.servers import AVX2, epcache, epcache_json, eventually, ok, refused, sha256

MIB = 1 << 20


@pytest.fixture(scope="module", params=["alone", "fleet"])
def site(request, postgres, s3, tmp_path_factory):
    shared = [postgres, s3] if request.param == "fleet" else []
    with Site(tmp_path_factory.mktemp(request.param), *shared) as made:
        worker = made.worker() if shared else None
        made.api = made.server(open=True, waits={"app.lifecycle._SWEEP_SECONDS": 1})
        made.compiler = worker.ready() if worker else made.api
        yield made


def index_of(site):
    return contextlib.closing(
        open_database(
            Settings(data_dir=site.data, **{name: url for name, url in site.settings.items() if name.islower()})
        )
    )


def token(site, *arguments):
    return {"Authorization": f"Bearer {site.run('token', 'create', *arguments).stdout.strip()}"}


def metrics(site):
    families = text_string_to_metric_families(site.api.http.get("/metrics").text)
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def test_a_compile_with_its_metrics_and_logs(site, tmp_path):
    api, source, before = site.api, models.with_cpu_only_operator(), metrics(site)
    answer = api.compile(source, headers={"X-Request-Id": "build-7"})
    embedded = api.compile(source, embed=True)
    results = api.save(answer, tmp_path / "separate"), api.save(embedded, tmp_path / "embedded")
    stock.assert_runs_like(source, models.feed(), *results)

    after = metrics(site)
    rise = {name: value - before.get(name, 0) for name, value in after.items()}
    assert all(name.startswith("epcache_") for name, *_ in after)
    assert (rise["epcache_lookups_total", "miss"], rise["epcache_lookups_total", "hit"]) == (1, 1)
    assert rise["epcache_served_bytes_total",] == sum(file["size"] for file in answer["files"] + embedded["files"])
    phases = answer["report"]["phases"]
    (compiling,) = (each for each in phases if each["name"] == "compile")
    assert rise["epcache_compile_seconds_sum", AVX2] == pytest.approx(compiling["seconds"])
    assert rise["epcache_compile_peak_heap_bytes_sum", AVX2] == max(each["peak_heap_bytes"] for each in phases)
    assert after["epcache_stored_bytes",] == sum(site.blobs().values())
    assert (after["epcache_queued_jobs",], after["epcache_workers",]) == (0, 1)

    logs = api.log.read_text() + site.compiler.log.read_text()
    records = [json.loads(line) for line in logs.splitlines()]
    (job_id,) = {each["job_id"] for each in records if each.get("request_id") == "build-7" and "job_id" in each}
    assert "Job ended" in [each["message"] for each in records if each.get("job_id") == job_id]
    assert PASSWORD not in logs
    assert SECRET_KEY not in logs


def test_a_disproved_artifact_is_replaced_by_its_repair(site):
    api, source = site.api, models.small_variances()
    first, samples = api.compile(source), models.npz(**models.FAR_BELOW_ZERO)
    repaired = api.compile(None, files={"model": ("model.onnx", source.SerializeToString()), "in": ("in.npz", samples)})
    assert (repaired["key"], len(repaired["report"]["repairs"])) == (first["key"], 1)
    assert ok(api.post(source, wait=False))["files"] == repaired["files"] != first["files"]
    assert [check_copy(api, each).status_code for each in (first, repaired)] == [410, 204]


def test_a_repeated_hit_follows_each_change(site):
    api, admin = site.api, token(site, "--namespace", "repeated", "--scope", "admin")
    reader = site.json("token", "create", "--namespace", "repeated", "--scope", "read")

    def resolve(headers=admin):
        wanted = {"model": "m:live", "target": AVX2, "verify": "load"}
        return api.http.post("/v1/resolve?wait=false", json=wanted, headers=headers)

    def build(version):
        source = models.dense().SerializeToString()
        answer = api.compile(source, headers=admin, verify="load")
        ok(api.http.put(f"/v1/models/m:{version}", json={"model": sha256(source), "aliases": ["live"]}, headers=admin))
        return answer

    first, before = build(1), metrics(site)
    assert [ok(resolve())["key"] for _ in range(3)] == [first["key"]] * 3
    assert metrics(site)["epcache_lookups_total", "hit"] == before["epcache_lookups_total", "hit"] + 3
    refused(resolve({}), "not_found")  # in another namespace
    second = build(2)
    assert ok(resolve())["key"] == second["key"]
    ok(api.http.put("/v1/aliases/m:live", json={"version": "1"}, headers=admin))
    assert ok(resolve())["key"] == first["key"]

    reading = {"Authorization": f"Bearer {reader['token']}"}
    ok(resolve(reading))
    with index_of(site) as database:  # as another process does, and too quickly for any time limit
        ok(resolve(reading))
        Tokens(database).revoke(reader["id"])
        refused(resolve(reading), "unauthorized", "revoked")

    reading = token(site, "--namespace", "repeated", "--scope", "read")
    ok(resolve(reading))
    api.http.delete(first["manifest"], headers=admin).raise_for_status()
    refused(resolve(reading), "forbidden")

    ok(api.http.put("/v1/aliases/m:live", json={"version": "2"}, headers=admin))
    ok(resolve(reading))
    site.overwrite(second["files"][1]["sha256"], b"damaged", "repeated")
    time.sleep(CHECK_SECONDS)
    refused(resolve(reading), "forbidden")
    for path in (second["manifest"], "/v1/models/m:live", "/v1/models/m:1", "/v1/models/m:2"):
        api.http.delete(path, headers=admin).raise_for_status()


def test_each_build_counts_once_and_a_version_finds_its_artifacts(site, tmp_path):
    api, headers, source = site.api, token(site, "--namespace", "builds", "--scope", "admin"), models.dense()

    def counts():
        text = api.http.get("/metrics", headers=headers).text
        found = {
            each.labels.get("result"): each.value
            for f in text_string_to_metric_families(text)
            for each in f.samples
            if each.name == "epcache_lookups_total"
        }
        overview = ok(api.http.get("/v1/overview", headers=headers))
        assert found == {"hit": overview["hits"], "miss": overview["misses"], "joined": overview["joined"]}
        return [found[each] for each in ("hit", "miss", "joined")]

    def listed(**query):
        return ok(api.http.get("/v1/artifacts", params=query, headers=headers))["artifacts"]

    with Client(api.url, headers["Authorization"].split()[1]) as client:
        first = client.push(models.saved(source, tmp_path / "m.onnx"), "ranker:1", verify="load")
        source.doc_string = "exported again"
        client.push(models.saved(source, tmp_path / "m.onnx"), "ranker:2", verify="load")
        client.push(models.saved(models.dense(), tmp_path / "m.onnx"), "ranker:10")
        wanted = ResolveRequest(model="ranker:1", target=AVX2)
        client.request(wanted)  # as `session()` does, which then asks again to wait for the job
        key = client.resolve(wanted).key
        assert counts() == [0, 1, 0]
        assert client.resolve(ResolveRequest(model="ranker:2", target=AVX2)).cache == "hit"
        assert counts() == [1, 1, 0]
        build = Build(model=first.source.model, target=AVX2, verify="load")
        builds = [build, build.model_copy(update={"embed": True}), build.model_copy(update={"dims": {"batch": 3}})]
        other = client.build(BatchRequest(builds=builds))[2].key
        assert counts() == [3, 2, 0]

    related = {each["key"]: each["models"] for each in listed(model=["ranker:1", "ranker:2", "ranker:10"])}
    assert related == {key: ["ranker:1", "ranker:2"], other: ["ranker:1"]}
    assert listed(model="ranker:10") == []
    assert [(each["key"], each["spec"]["dims"]) for each in listed(search="batch=3")] == [(other, {"batch": 3})]
    versions = ok(api.http.get("/v1/models?sort=number&after=ranker:1", headers=headers))["models"]
    assert [each["version"] for each in versions] == ["2", "10"]
    newer, older = listed(sort="used")
    api.http.delete(f"/v1/artifacts/{newer['key']}", headers=headers).raise_for_status()
    assert listed(sort="used", cursor=newer["cursor"]) == [older]
    for path in (f"artifacts/{older['key']}", *(f"models/ranker:{version}" for version in (1, 2, 10))):
        api.http.delete(f"/v1/{path}", headers=headers).raise_for_status()


def test_the_migrations_give_the_schema(site):
    with index_of(site) as database, database.read() as connection:
        # On SQLite, DBOS's tables lie among ours.
        ours = {"include_name": lambda name, kind, _: kind != "table" or name in schema.metadata.tables}
        assert compare_metadata(MigrationContext.configure(connection, opts=ours), schema.metadata) == []


def test_a_failed_job_leaves_nothing_and_keeps_its_text(site):
    before = site.blobs()
    source = models.model([models.node("Odd", ["x"], ["y"], domain="o\0'é")], domains=["o\0'é"])
    problem = site.api.post(source, dim="nul\0=1").json()
    assert problem["status"] == 422
    assert metrics(site)["epcache_jobs_failed_last_hour",] == 1
    assert ok(site.api.http.get(problem["job"]))["order"]["builds"][0]["dims"] == {"nul\0": 1}
    (found,) = ok(site.api.http.get("/v1/jobs", params={"search": f"nul=1 {problem['code']}"}))["jobs"]
    assert (found["url"], found["retryable"]) == (problem["job"], False)
    refused(site.api.http.get("/v1/jobs/%00"), "not_found")
    eventually(lambda: site.blobs().keys() <= before.keys(), "the source is gone", 30)


def test_the_overview_and_searches_keep_to_a_namespace(site):
    headers = token(site, "--namespace", "counted", "--scope", "admin")
    sources = {"100%_Sure": models.dense(), "other": models.dense()}
    answers = [site.api.compile(source, headers=headers, name=name, verify="load") for name, source in sources.items()]
    time.sleep(1.1)  # uses are recorded to the second
    site.api.compile(sources["100%_Sure"], headers=headers, verify="load")

    def titles(kind, **query):
        return [each["title"] for each in ok(site.api.http.get(f"/v1/{kind}", params=query, headers=headers))[kind]]

    seen = ok(site.api.http.get("/v1/overview", headers=headers))
    assert (seen["hits"], seen["misses"], seen["artifacts"], seen["scope"]) == (1, 2, 2, "admin")
    assert seen["saved_seconds"] == pytest.approx(answers[0]["report"]["startup"]["without_artifact_seconds"])
    assert sum(file["size"] for each in answers for file in each["files"]) < seen["stored_bytes"]
    for kind in ("artifacts", "jobs"):
        assert titles(kind, search="%") == titles(kind, search=" AVX2  sure") == ["100%_Sure.onnx"]
        assert titles(kind, search="other qnn") == ok(site.api.http.get(f"/v1/{kind}?search=sure"))[kind] == []
        refused(site.api.http.get(f"/v1/{kind}?search=%00"), "invalid_request")
    assert titles("artifacts", sort="used", limit=1) == ["100%_Sure.onnx"]
    assert titles("artifacts", sort="used", after=answers[0]["key"]) == ["other.onnx"]
    for each in answers:
        site.api.http.delete(each["manifest"], headers=headers)


def test_a_damaged_blob_is_never_downloaded_and_is_rebuilt(site, tmp_path):
    source = models.dense()
    answer = site.api.compile(source, verify="load")
    for name, content in [("changed", "zeros"), ("cut short", b"left"), ("deleted", None)]:
        blob = answer["files"][1]
        site.overwrite(blob["sha256"], bytes(blob["size"]) if content == "zeros" else content)
        for url in (blob["url"], answer["tar"], f"{answer['manifest']}/embedded/m.onnx"):
            refused(site.api.http.get(url, headers={"Range": "bytes=9-"}), "not_found", "damaged")
        answer = site.api.compile(source, verify="load")
        assert (answer["cache"], blob["name"] in answer["miss_reason"]) == ("miss", True)
        site.api.save(answer, tmp_path / name)


def rot(site, file):
    """Change a blob behind the store's back: its size and its stamp stay as the index has them."""
    site.overwrite(file["sha256"], bytes(file["size"]))
    if site.s3:
        found = site.s3.client.head_object(
            Bucket="epcache", Key=f"{site.prefix}/blobs/default/{file['sha256'][:2]}/{file['sha256']}"
        )
        stamp = f"{found['LastModified'].timestamp():.0f} {found['ETag']}"
    else:
        stamp = str(site.api.blob(file["sha256"]).stat().st_mtime_ns)
    with index_of(site) as database, database.write() as connection:
        connection.execute(schema.blobs.update().filter_by(digest=file["sha256"]).values(stamp=stamp))


def test_silent_rot_is_caught_by_the_first_whole_read_by_a_check_and_by_fsck(site, tmp_path):
    api, source = site.api, models.dense(width=1024)
    answer = api.compile(source, verify="load")
    rot(site, answer["files"][1])
    assert api.post(source, verify="load", wait=False).status_code == 200
    with pytest.raises(httpx.RemoteProtocolError, match="without sending complete message body"):
        api.http.get(f"{answer['manifest']}/embedded/m.onnx")
    answer = api.compile(source, verify="load")
    assert answer["cache"] == "miss"

    assert api.http.post(f"{answer['manifest']}/check").status_code == 204
    rot(site, answer["files"][1])
    refused(api.http.post(f"{answer['manifest']}/check"), "not_found", "damaged")

    # The source too, which the command then uploads again.
    path = models.saved(source, tmp_path / "m.onnx")
    rot(site, {"sha256": sha256(path.read_bytes()), "size": path.stat().st_size})
    answer = epcache_json("compile", path, "--target", AVX2, "--server", api.url, "-o", tmp_path)
    assert (answer["cache"], answer["report"]["proof"]["verified"]) == ("miss", "outputs")
    rot(site, {"sha256": sha256(path.read_bytes()), "size": path.stat().st_size})
    older = ("--target", "openvino-cpu-avx", "-o", tmp_path / "older")
    assert epcache_json("pull", path, *older, "--server", api.url)["cache"] == "miss"

    if site.s3:
        assert "store_url" in site.run("fsck", store_url="s3://epcache/mistyped", status=1).stderr
    assert site.json("fsck")["damage"] == []
    rot(site, answer["files"][1])
    found = site.json("fsck", "--dry-run", status=1)["damage"]
    assert [each["what"] for each in found] == [f"blob {answer['files'][1]['sha256']}", f"artifact {answer['key']}"]
    assert api.http.get(answer["manifest"]).status_code == 200
    assert site.json("fsck")["damage"] == found
    refused(api.http.get(answer["manifest"]), "not_found", "no artifact")
    assert answer["files"][1]["sha256"] not in site.blobs()


def test_transfers_resume_and_a_wrong_download_is_fetched_again(site, tmp_path):
    source = models.dense(3, width=2048)
    path, proxy = models.saved(source, tmp_path / "m.onnx"), site.proxy(site.api.url)
    size = path.stat().st_size
    assert size > PART_BYTES + 8 * MIB
    # By its digest, since with the source at hand little would be downloaded.
    arguments = ("pull", sha256(path.read_bytes()), "--target", AVX2, "--verify", "load", "--server", proxy.url, "-o")
    before = site.blobs()
    proxy.faults = {"up": (PART_BYTES + 4 * MIB, "cut"), "down": (30 * MIB, "cut")}

    with Client(proxy.url) as client:
        client.compile(path, target=AVX2, verify="load")
    answer = epcache_json(*arguments, tmp_path / "resumed")

    assert proxy.faults == {}
    assert size < proxy.passed["up"] < size + 8 * MIB
    assert size < proxy.passed["down"] < size + 8 * MIB
    assert sum(size for digest, size in site.blobs().items() if digest not in before) < 2.1 * size  # no part is left

    proxy.faults = {"down": (proxy.passed["down"] + MIB, "flip")}
    assert epcache_json(*arguments, tmp_path / "out")["cache"] == "hit"
    assert f"POST {answer['manifest']}/check" in site.api.log.read_text()
    saved = {file["name"]: sha256((tmp_path / "out" / file["name"]).read_bytes()) for file in answer["files"]}
    assert saved == {file["name"]: file["sha256"] for file in answer["files"]}

    # A download that is running outlives its artifact.
    blob = answer["files"][1]
    with site.api.http.stream("GET", blob["url"]) as response:
        chunks = response.iter_bytes()
        first = next(chunks)
        epcache("artifact", "delete", answer["key"], "--server", site.api.url)
        assert sha256(first + b"".join(chunks)) == blob["sha256"]
    eventually(lambda: site.blobs().keys() <= before.keys(), "the artifact and its source are gone", 30)


def test_namespaces_are_apart_and_scopes_hold(site):
    api, data = site.api, models.dense().SerializeToString()
    owner, reader = token(site, "--namespace", "a"), token(site, "--namespace", "a", "--scope", "read")
    stranger = token(site, "--namespace", "b", "--scope", "admin")
    job = api.submit(data, headers=owner, verify="load")
    answer = api.compile(data, headers=owner, verify="load")
    build = {"model": sha256(data), "target": AVX2, "verify": "load"}

    assert api.http.get(route_of(File(**answer["files"][1]), "index"), headers=reader).status_code == 200

    known = {answer["key"]: "f" * 64, sha256(data): "e" * 64, job["id"]: "d" * 32}
    for method, url, body in [
        *(("GET", url, None) for url in (answer["manifest"], answer["tar"], answer["files"][1]["url"])),
        *(("GET", job["url"] + end, None) for end in ("", "/log", "/events")),
        *(("GET", route_of(File(**answer["files"][1]), what), None) for what in ("sample", "index")),
        ("POST", route_of(File(**answer["files"][1]), "ranges"), json.dumps({"ranges": [[0, 9]]})),
        ("POST", f"{job['url']}/cancel", None),
        ("DELETE", answer["manifest"], None),
        ("PUT", f"{answer['manifest']}/pin", None),
        ("POST", f"{answer['manifest']}/check", None),
        ("GET", f"/v1/uploads/{sha256(data)}", None),
        ("POST", f"/v1/uploads/{sha256(data)}", json.dumps({"parts": [sha256(data)]})),
        ("POST", "/v1/builds", json.dumps(build)),
    ]:
        # The answer is the very one that something which does not exist gets.
        def unknown(text):
            for real, made_up in known.items():
                text = text and text.replace(real, made_up)
            return text

        theirs = api.http.request(method, url, content=body, headers=stranger)
        assert theirs.status_code in (404, 409)
        assert (
            unknown(theirs.text) == api.http.request(method, unknown(url), content=unknown(body), headers=stranger).text
        )
    assert ok(api.http.get("/v1/jobs", headers=stranger)) == {"jobs": []}
    assert ok(api.http.get("/v1/artifacts", headers=stranger)) == {"artifacts": []}

    assert ok(api.http.post("/v1/builds", json=build, headers=reader))["cache"] == "hit"
    assert api.http.get(answer["tar"], headers=reader).status_code == 200
    refused(api.http.post("/v1/builds", json=build | {"force": True}, headers=reader), "forbidden", "compile")
    refused(api.post(data, headers=reader), "forbidden", status=403)
    refused(api.http.delete(answer["manifest"], headers=owner), "forbidden", "admin")


@pytest.mark.usefixtures("slow_steps")
def test_eviction_spares_what_is_pinned_used_shared_or_queued(site, tmp_path):
    api = site.api
    site.json("gc", max_store_size=1)
    sources = [models.dense(width=256) for _ in range(3)]
    pinned, old, used = (api.compile(source, verify="load") for source in sources)
    sibling = api.compile(sources[1], verify="load", dim="batch=1")  # shares the source of `old`
    site.run("artifact", "pin", pinned["key"])
    time.sleep(1)  # uses are recorded to the second
    api.http.head(used["tar"])
    total = sum(site.blobs().values())

    plan = site.json("gc", "--dry-run", max_store_size=total - 1)
    assert ([each["key"] for each in plan["evicted"]], sum(site.blobs().values())) == ([old["key"]], total)
    assert site.json("gc", max_store_size=total - 1)["evicted"] == plan["evicted"]
    assert sum(site.blobs().values()) == total - plan["freed_bytes"]
    assert sha256(sources[1].SerializeToString()) in site.blobs()
    api.save(sibling, tmp_path / "sibling")
    assert site.json("gc", max_age_days=1)["evicted"] == []

    running, children = [], []
    for step in ("prepare", "compile"):  # both slots
        running.append(api.submit(models.dense(), verify="load"))
        children.append(site.compiler.frozen(step))
    job = api.submit(sources[2], dim="batch=5", verify="load")
    evicted = site.json("gc", max_age_days=1e-9)["evicted"]
    assert [(each["key"], each["reason"]) for each in evicted] == [(used["key"], "age"), (sibling["key"], "age")]
    assert sha256(sources[2].SerializeToString()) in site.blobs()
    assert ok(api.http.get(job["url"]))["status"] == "queued"
    for child in children:
        child.resume()
    assert [api.finished(each)["status"] for each in [*running, job]] == ["succeeded"] * 3

    # A compile makes room by itself, and not at its own expense.
    newest = site.json("compile", models.saved(models.dense(), tmp_path / "m.onnx"), "-o", tmp_path, max_store_size=1)
    listed = epcache_json("artifact", "list", "--server", api.url)["artifacts"]
    assert {each["key"]: each["pinned"] for each in listed} == {pinned["key"]: True, newest["key"]: False}
    refused(api.http.delete(pinned["manifest"]), "pinned")
    epcache("artifact", "unpin", pinned["key"], "--server", api.url)
    site.json("gc", max_store_size=1)
    eventually(lambda: site.blobs() == {}, "the store is empty", 30)


def test_an_upload_that_no_build_uses_expires(site):
    data = os.urandom(100)
    ok(site.api.http.put(f"/v1/uploads/{sha256(data)}", content=data), 201)
    site.run("gc")
    assert sha256(data) in site.blobs()
    with index_of(site) as database, database.write() as connection:
        connection.execute(schema.holds.update().values(expires_at=schema.holds.c.expires_at - 24 * 3600))
    eventually(lambda: sha256(data) not in site.blobs(), "the server sweeps it", 60)


def test_doctor(site, tmp_path):
    if site.s3:
        _, store = site.json("doctor", AWS_SECRET_ACCESS_KEY="wrong", status=3)["checks"]
        assert (store["ok"], "these credentials" in store["detail"]) == (False, True)
    before = site.blobs()
    arguments = ("--target", "openvino-cpu", "--target", "openvino-npu-4000", "--data-dir", tmp_path / "new")
    checks = epcache_json("doctor", *arguments, status=3, **site.settings)["checks"]
    assert [each["ok"] for each in checks] == [True, True, True, False, True]
    assert checks[0]["detail"].startswith("postgresql" if site.s3 else "sqlite")
    assert "proven: outputs" in checks[2]["detail"]
    eventually(lambda: site.blobs().keys() <= before.keys(), "it leaves nothing", 30)
