"""Several processes over PostgreSQL and S3, and their faults."""

import contextlib
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import httpx
import psycopg
import pytest

from benchmarks import heap, synthetic
from epcache.app.service import Service
from epcache.config.settings import Settings
from epcache.store.index import schema
from support import models
from support.infrastructure import BUCKET, Site
from support.servers import AVX2, epcache, epcache_json, eventually, gone, ok, refused, sha256

MIB = 1 << 20
SSE41 = "openvino-cpu-sse41"


def in_two_parts():
    """Its source and its blob are each large enough for a multipart upload."""
    return models.dense(2, width=1024)


def stalling(site):
    """Settings for a process whose first large write to S3 never ends, though S3 answers it otherwise."""
    proxy = site.proxy(site.s3.url)
    proxy.faults = {"up": (MIB, "hold")}
    return proxy, {"AWS_ENDPOINT_URL": proxy.url}


def status_of(api, job):
    return ok(api.http.get(job["url"]))["status"]


@pytest.mark.usefixtures("slow_steps")
def test_32_identical_requests_make_one_compile_and_sigterm_drains(fleet):
    workers = [fleet.worker("--jobs", 1) for _ in range(2)]
    apis, source = [fleet.server(name) for name in "ab"], models.dense()
    for worker in workers:
        worker.ready()
    with ThreadPoolExecutor(32) as pool:
        # Two names, so that two jobs on two workers must agree too.
        answers = list(pool.map(lambda n: apis[n % 2].compile(source, name="ab"[n % 4 // 2]), range(32)))
    assert [answer["cache"] for answer in answers].count("miss") == 1
    assert len({answer["key"] for answer in answers}) == 1
    logs = [apis[0].http.get(f"{job['url']}/log").text for job in ok(apis[0].http.get("/v1/jobs"))["jobs"]]
    assert "".join(logs).count("== compile") == 1

    with ThreadPoolExecutor(4) as pool:
        waiting = [pool.submit(apis[0].compile, models.dense()) for _ in workers]
        children = list(pool.map(lambda worker: worker.frozen(), workers))
        queued = apis[1].submit(models.dense())
        for stopping in (apis[0], workers[0]):
            stopping.process.terminate()
            stopping.wait_for_log("Shutting down")
        for child in children:
            child.resume()
        assert [each.result()["cache"] for each in waiting] == ["miss", "miss"]
    assert (apis[0].process.wait(), workers[0].process.wait()) == (0, 0)
    assert apis[1].finished(queued)["status"] == "succeeded"
    assert queued["id"] in workers[1].log.read_text()


@pytest.mark.usefixtures("slow_steps")
def test_jobs_go_to_the_workers_that_have_their_target_and_the_memory(fleet, tmp_path):
    api, source = fleet.server(), models.dense()
    refused(api.post(source), "no_worker", status=503)
    small, old = fleet.worker("--target", AVX2, "--memory", "300MiB"), fleet.worker("--target", "*-sse41")
    small.ready(), old.ready()
    listed = ok(api.http.get("/v1/workers"))["workers"]
    assert sorted(each["targets"]["default"] for each in listed) == [[AVX2], [SSE41]]
    refused(api.post(source, target="openvino-cpu-avx"), "target_unavailable", "worker_targets")

    # It has two slots, but the memory for one job.
    first = api.submit(models.dense(), verify="load")
    child = small.frozen()
    second = api.submit(models.dense(), verify="load")
    assert api.compile(source, target=SSE41, verify="load")["target"] == SSE41
    assert status_of(api, second) == "queued"
    resumed_at = datetime.now(UTC)
    child.resume()
    assert api.finished(first)["status"] == "succeeded"
    assert datetime.fromisoformat(api.finished(second)["started_at"]) > resumed_at

    models.saved(models.dense(), tmp_path / "m.onnx")
    matrix = models.saved(
        f'model = "m.onnx"\ntargets = ["{SSE41}", "{AVX2}"]\nverify = "load"'.encode(), tmp_path / "m.toml"
    )
    results = epcache_json("matrix", matrix, "--server", api.url, "-o", tmp_path)["results"]
    assert [(each["target"], each["cache"]) for each in results] == [(SSE41, "miss"), (AVX2, "miss")]
    # One worker prepared the model for both.
    assert sorted(each["report"]["phases"][0]["peak_heap_bytes"] > 0 for each in results) == [False, True]

    old.process.terminate()
    old.process.wait()
    assert api.compile(source, target=SSE41, verify="load")["cache"] == "hit"
    failure = epcache("compile", tmp_path / "m.onnx", "--target", SSE41, "--force", "--server", api.url, status=3)
    assert "No live worker builds openvino-cpu-sse41" in failure.stderr


@pytest.mark.usefixtures("slow_steps")
def test_kill_9_of_workers_and_an_api_process_at_each_step(fleet, tmp_path):
    publishing, stalled_worker = stalling(fleet)
    storing, stalled_api = stalling(fleet)
    victims = [fleet.worker("--jobs", 1, **each) for each in ({}, {}, {}, stalled_worker)]
    api, doomed = fleet.server(), fleet.server("doomed", **stalled_api)
    for victim in victims:
        victim.ready()
    with ThreadPoolExecutor(6) as pool, doomed.started_upload(MIB, bytes(1000)):
        children = [
            pool.submit(v.frozen, step) for v, step in zip(victims, ("prepare", "compile", "prove"), strict=False)
        ]
        jobs = [api.submit(in_two_parts(), verify="load") for _ in victims]
        children = [child.result() for child in children]
        accepted = doomed.submit(models.dense(), verify="load")
        cut_off = pool.submit(doomed.post, in_two_parts())
        eventually(lambda: publishing.holding.is_set() and storing.holding.is_set(), "two uploads to S3 stall")
        assert len(fleet.s3.unfinished(fleet.prefix)) == 2
        assert ok(api.http.get("/v1/artifacts"))["artifacts"] == []
        rescuer = fleet.worker("--jobs", 5).ready()
        for each in (*victims, doomed):
            each.process.kill()
        with pytest.raises(httpx.TransportError):
            cut_off.result()

    eventually(lambda: all(map(gone, children)), "no child is orphaned", 30)
    eventually(lambda: all(job["id"] in rescuer.log.read_text() for job in jobs), "the other worker takes over", 30)
    wanted = set()
    for job in [*jobs, accepted]:
        ended = api.finished(job)
        api.save(ended["result"], tmp_path / job["id"])
        manifest = api.manifest(ended["result"])
        wanted |= {ended["order"]["builds"][0]["model"], manifest["embedded"]["frame"]["sha256"]}
        wanted |= {file["sha256"] for file in (*manifest["files"], manifest["self_test"])}
    eventually(
        lambda: fleet.blobs().keys() == wanted and not fleet.s3.unfinished(fleet.prefix), "leftovers are swept", 90
    )


@pytest.mark.usefixtures("slow_steps")
def test_kill_9_of_a_lone_server_at_each_step(s3, tmp_path):
    with Site(tmp_path, s3=s3) as site:
        proxy = site.proxy(s3.url)
        server = site.server(jobs=5, AWS_ENDPOINT_URL=proxy.url)
        jobs, children = [], []
        for step in ("prepare", "compile", "prove"):
            jobs.append(server.submit(models.dense(), verify="load"))
            children.append(server.frozen(step))
        jobs.append(server.submit(in_two_parts(), verify="load"))
        proxy.faults = {"up": (proxy.passed["up"] + MIB, "hold")}
        eventually(proxy.holding.is_set, "the blob's upload stalls")
        with server.started_upload(MIB, bytes(1000)):
            eventually(lambda: len(list(site.data.glob("scratch/*"))) == 5, "the upload starts")
            server.process.kill()
        eventually(lambda: all(map(gone, children)), "no child is orphaned", 30)
        assert len(s3.unfinished(site.prefix)) == 1
        # As if the first job had brought down two servers before this one.
        with contextlib.closing(sqlite3.connect(site.data / "index.sqlite")) as index, index:
            assert index.execute("SELECT count(*) FROM artifacts").fetchone() == (0,)
            index.execute("UPDATE tasks SET deaths = 2 WHERE job = ?", [jobs[0]["id"]])

        again = site.server(waits={"app.lifecycle._SWEEP_SECONDS": 1})

        poison, *others = map(again.finished, jobs)
        assert "3 workers died" in poison["problem"]["detail"]
        assert [job["status"] for job in others] == ["succeeded"] * 3
        eventually(
            lambda: not (list(site.data.glob("scratch/*")) or s3.unfinished(site.prefix)), "leftovers are swept", 60
        )


@pytest.mark.usefixtures("slow_steps")
def test_an_outage_is_a_503_and_passes_with_no_restart(fleet, postgres, tmp_path):
    proxy = fleet.proxy(fleet.s3.url)
    fleet.settings["AWS_ENDPOINT_URL"] = proxy.url
    worker = fleet.worker(shutdown_timeout=0, waits={"cli.processes._EXIT_SECONDS": 2})
    api, cached = fleet.server(), models.dense()
    worker.ready()
    api.compile(cached, verify="load")
    for number, outage in enumerate((postgres.outage, proxy.outage)):
        job = api.submit(models.dense(), verify="load")
        child = worker.frozen("prove")
        with ThreadPoolExecutor(1) as pool:
            with outage():
                child.resume()
                # Under a new name, since a server repeats a recent hit without asking the store.
                path = models.saved(cached, tmp_path / f"m{number}.onnx")
                arguments = ("compile", path, "--target", AVX2, "--verify", "load")
                seen = api.log.read_text().count("POST /v1/matrix")
                command = pool.submit(epcache_json, *arguments, "--server", api.url, "-o", tmp_path)
                for response in (api.http.get("/readyz"), api.post(cached, verify="load"), api.post(models.dense())):
                    refused(response, "unavailable", status=503)
                    assert int(response.headers["retry-after"]) > 0
                ok(api.http.get("/healthz"))
                eventually(
                    lambda seen=seen: api.log.read_text().count("POST /v1/matrix") > seen + 1, "the command retries"
                )
                eventually(lambda child=child: gone(child), "the proof ends")
            assert command.result()["cache"] == "hit"
        ok(api.http.get("/readyz"))
        assert api.finished(job)["status"] == "succeeded"
        assert api.http.get(f"{job['url']}/log").text.count("== compile") == 1
        eventually(lambda: ok(api.http.get("/v1/workers"))["workers"], "the worker has renewed its lease", 30)
    assert api.compile(models.dense(), verify="load")["cache"] == "miss"

    api.submit(models.dense(), verify="load")
    worker.frozen()
    with postgres.outage():
        worker.process.terminate()
        eventually(lambda: worker.process.poll() == 0, "a worker stops though it cannot hand its task back", 90)


def test_large_results_stream_through_s3_by_redirect_and_into_a_users_bucket(fleet, s3, tmp_path):
    worker, api = fleet.worker(), fleet.server(redirect_downloads=True)
    source = synthetic.write_model(tmp_path / "source", 96 * MIB)
    with heap.watch(api.process.pid) as serving, heap.watch(worker.ready().process.pid) as working:
        answer = api.compile(source, embed=True, verify="load")
        api.save(answer, tmp_path / "embedded")
    assert serving.root - serving.idle < 64 * MIB
    assert working.root - working.idle < 64 * MIB

    blob = api.manifest(answer)["files"][1]
    redirect = api.http.get(f"{answer['manifest']}/separate/{blob['name']}")
    assert (redirect.status_code, redirect.headers["location"].startswith(s3.url)) == (307, True)
    direct = api.http.get(f"{answer['manifest']}/separate/m.onnx?redirect=false")
    assert sha256(direct.content) == api.manifest(answer)["files"][0]["sha256"]
    for form in ([], ["--embed"]):
        prefix = f"{fleet.prefix}-own/{len(form)}"
        arguments = ("compile", source, "--target", AVX2, "--verify", "load", *form, "--server", api.url)
        files = epcache_json(*arguments, "-o", f"s3://{BUCKET}/{prefix}", **s3.variables)["files"]
        found = {name: sha256(s3.read(f"{prefix}/{name}")) for name in s3.objects(prefix) if not name.startswith(".")}
        assert found == {file["name"]: file["sha256"] for file in files}

    # A download that goes wrong on its way never becomes an object.
    proxy = fleet.proxy(api.url)
    proxy.faults = {"down": (20 * MIB, "cut")}
    whole = ("pull", sha256(source.read_bytes()), *arguments[2:])  # with no source to copy from
    failing = ("--server", proxy.url, "-o", f"s3://{BUCKET}/{fleet.prefix}-cut")
    assert "No answer" in epcache(*whole, *failing, status=3, retry_timeout=0, **s3.variables).stderr
    assert (s3.objects(f"{fleet.prefix}-cut"), s3.unfinished(f"{fleet.prefix}-cut")) == ({}, [])


def test_a_worker_that_loses_s3_leaves_its_jobs_and_a_broken_upload_is_swept(fleet):
    proxy, own = fleet.proxy(fleet.s3.url), fleet.proxy(fleet.s3.url)
    cut_off, api = fleet.worker(AWS_ENDPOINT_URL=proxy.url), fleet.server(AWS_ENDPOINT_URL=own.url)
    cut_off.ready()
    with proxy.outage():
        job = api.submit(models.dense(), verify="load")
        cut_off.wait_for_log("The object store failed")
        fleet.worker()
        assert api.finished(job)["status"] == "succeeded"

    own.faults = {"up": (own.passed["up"] + MIB, "stall")}
    with ThreadPoolExecutor(1) as pool:
        upload = pool.submit(api.post, in_two_parts())
        eventually(own.stalled.is_set, "the upload stalls")
        with own.outage():
            refused(upload.result(), "unavailable", status=503)
            assert fleet.s3.unfinished(fleet.prefix)
            own.stalled.clear()
    eventually(lambda: not fleet.s3.unfinished(fleet.prefix), "it is swept", 60)


def test_a_new_process_judges_no_hold(fleet, monkeypatch):
    for name, value in fleet.s3.variables.items():
        monkeypatch.setenv(name, value)
    settings = Settings(data_dir=fleet.data, **{name: url for name, url in fleet.settings.items() if name.islower()})
    with contextlib.closing(Service(settings)) as service, service.store.scratch() as scratch:
        cache, digest = service.cache("default"), sha256(b"held")
        cache.files.put(scratch.name, {digest: models.saved(b"held", scratch / "file")})
        # As after an outage, before its owner could renew it.
        service.store.heartbeat.keep(scratch.name, lambda *_: None)
        with service.store.database.write() as connection:
            connection.execute(schema.holds.update().values(expires_at=1))
        Service(settings).close()
        assert cache.files.find_damage(digest) is None


@pytest.mark.parametrize(
    ("setting", "change", "named"),
    [
        ("database_url", lambda url: f"{url}?ssl=true", '"ssl"'),
        ("database_url", lambda url: url.replace("-password@", "@secret@"), "%40"),
        ("store_url", lambda url: "s3://[x/y", "BUCKET/PREFIX"),
        ("AWS_ENDPOINT_URL", lambda url: url.removeprefix("http://"), "http://HOST:PORT"),
    ],
)
def test_a_mistyped_address_is_explained(fleet, setting, change, named):
    problem = fleet.json("gc", status=1, **{setting: change(fleet.settings[setting])})
    assert (problem["code"], named in problem["detail"]) == ("invalid_settings", True)


@pytest.mark.usefixtures("slow_steps")
def test_a_matrix_spreads_a_dead_workers_build_goes_first_and_its_rows_are_pruned(fleet):
    doomed = fleet.worker("--jobs", 1, "--memory", "8GiB")
    survivor, api = fleet.worker("--jobs", 1), fleet.server()
    doomed.ready(), survivor.ready()
    digest = ok(api.http.post("/v1/uploads", content=models.dense().SerializeToString()), 201)["sha256"]
    builds = [{"model": digest, "target": AVX2, "verify": "load", "dims": {"batch": n}} for n in (1, 2)]
    with ThreadPoolExecutor(2) as pool:
        steps = [pool.submit(worker.frozen) for worker in (doomed, survivor)]
        matrix = ok(api.http.post("/v1/matrix?wait=false", json={"builds": builds}), 202)
        step = [each.result() for each in steps][1]
    assert [each["running"] for each in ok(api.http.get("/v1/workers"))["workers"]] == [1, 1]
    later = [api.submit(models.dense(), dim="none=1") for _ in range(4)]  # two in each pool's queue

    doomed.process.kill()
    with psycopg.connect(fleet.settings["database_url"], autocommit=True) as index:
        counts = "SELECT (SELECT count(*) FROM workers), (SELECT count(*) FROM pools), count(*) FROM dbos.queues"
        eventually(lambda: time.sleep(0.2) or index.execute(counts).fetchone() == (1, 1, 1), "the rows go", 90)
    step.resume()

    ended = api.finished(matrix)
    assert ended["status"] == "succeeded"
    assert ended["finished_at"] < min(api.finished(job)["started_at"] for job in later)
