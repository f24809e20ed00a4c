"""Jobs, and what happens to them when a compiler or the server fails."""

import contextlib
import functools
import json
import os
import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from support import models
from support.servers import AVX2, epcache, epcache_json, eventually, gone, ok, refused


def test_a_job_can_be_followed_read_and_listed(server):
    source = models.dense()
    job, twin = server.submit(source), server.submit(source)
    assert (job["cache"], twin["cache"], twin["id"]) == ("miss", "joined", job["id"])

    with server.http.stream("GET", f"{job['url']}/events") as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        events = [json.loads(line[5:]) for line in response.iter_lines() if line.startswith("data:")]

    phases = [event["phase"] for event in events]
    assert phases.index("compile") < phases.index("prove")
    assert events[-1] == ok(server.http.get(job["url"]))
    assert (events[-1]["status"], events[-1]["result"]["cache"]) == ("succeeded", "miss")
    assert ok(server.http.get("/v1/jobs", params={"status": "succeeded", "limit": 1}))["jobs"] == [events[-1]]
    older = ok(server.http.get("/v1/jobs", params={"before": job["id"]}))["jobs"]
    assert job["id"] not in [each["id"] for each in older]
    assert "Compiling partition 1" in server.http.get(f"{job['url']}/log").text
    refused(server.http.post(f"{job['url']}/cancel"), "job_finished")


@pytest.mark.usefixtures("slow_steps")
def test_cancelling_ends_the_child_and_answers_those_who_wait(server):
    before = server.stored()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(server.post, models.dense())
        child = server.frozen()
        (job,) = ok(server.http.get("/v1/jobs", params={"status": "running"}))["jobs"]
        assert ok(server.http.post(f"{job['url']}/cancel"))["status"] == "cancelled"
        refused(waiting.result(), "cancelled")
    eventually(lambda: gone(child) and server.stored() <= before, "the child and its files are gone", 30)


@pytest.mark.usefixtures("slow_steps")
def test_a_dropped_connection_does_not_cancel(server):
    source = models.dense()
    with ThreadPoolExecutor(1) as pool:
        body, query = source.SerializeToString(), {"target": AVX2}
        request = pool.submit(
            server.http.post, "/v1/compile", content=body, params=query, timeout=httpx.Timeout(60, read=1)
        )
        child = server.frozen("prepare")
        with pytest.raises(httpx.ReadTimeout):
            request.result()
    child.resume()
    assert server.finished(ok(server.http.get("/v1/jobs"))["jobs"][0])["status"] == "succeeded"
    assert server.compile(source)["cache"] == "hit"


@pytest.mark.usefixtures("slow_steps")
def test_a_crash_fails_one_job_with_its_log_and_the_child_has_no_secret(start_server, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-secret")
    monkeypatch.setenv("VENDOR_SDK_ROOT", "wanted")
    server = start_server(openvino_route="native", pass_environment=["VENDOR_SDK_ROOT"])
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(server.post, models.dense())
        child = server.frozen()
        environment = child.environ()
        other = server.submit(models.dense())
        child.send_signal(signal.SIGSEGV)
        child.resume()
        problem = refused(waiting.result(), "compiler_crashed", "Segmentation fault")
    log = server.http.get(f"{problem['job']}/log").text
    assert "Fatal Python error" in log
    assert "Extension modules" in problem["log"] in log
    assert server.finished(other)["status"] == "succeeded"
    assert environment["VENDOR_SDK_ROOT"] == "wanted"
    assert not {"a-secret", os.environ["HOME"]} & set(environment.values())
    assert not [name for name in environment if name.startswith("EPCACHE")]


@pytest.mark.usefixtures("slow_steps")
def test_a_hang_and_a_runaway_allocation_each_fail_their_job(start_server):
    server = start_server(compile_timeout=10, compile_memory="400MiB")
    digest = ok(server.http.post("/v1/uploads", content=models.dense().SerializeToString()), 201)["sha256"]
    resolve = functools.partial(server.http.post, "/v1/resolve", json={"model": digest, "target": AVX2})
    hanging = ok(resolve(params={"wait": False}), 202)
    child = server.frozen()
    refused(server.post(models.dense(), dim="batch=2000000"), "out_of_memory", "400 MiB")
    problem = server.finished(hanging)["problem"]
    assert (problem["code"], problem["status"], problem["transient"]) == ("timeout", 422, True)
    assert "== compile" in problem["log"]
    eventually(lambda: gone(child) and server.stored() == {server.blob(digest)}, "only the upload is left", 30)
    assert ok(resolve())["cache"] == "miss"  # a timeout is not held against the model


@pytest.mark.usefixtures("slow_steps")
def test_jobs_outlive_a_killed_server_and_its_child_does_not(start_server):
    server = start_server(jobs=1)
    running = server.submit(models.dense())
    child = server.frozen()
    queued = server.submit(models.dense())
    assert "Another server" in epcache("serve", "--port", 0, "--data-dir", server.data, status=1).stderr

    server.process.kill()
    eventually(lambda: gone(child), "the child dies with its parent", 30)
    again = start_server()

    assert [again.finished(job)["status"] for job in (running, queued)] == ["succeeded"] * 2
    assert not list((again.data / "scratch").iterdir())


@pytest.mark.usefixtures("slow_steps")
def test_sigterm_lets_the_running_job_end_and_keeps_the_queued_one(start_server):
    server = start_server(jobs=1, shutdown_timeout=200)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(server.post, models.dense())
        child = server.frozen()
        second = pool.submit(server.post, models.dense())
        eventually(lambda: ok(server.http.get("/v1/jobs?status=queued"))["jobs"], "the second job is queued")
        server.process.terminate()
        eventually(lambda: "Shutting down" in server.log.read_text(), "the server starts to stop")
        child.resume()
        assert ok(first.result())["cache"] == "miss"
        kept = refused(second.result(), "unavailable", "kept", status=503)
    assert server.process.wait() == 0
    assert start_server().finished({"url": kept["job"]})["status"] == "succeeded"


@pytest.mark.usefixtures("slow_steps")
def test_the_command_follows_a_job_through_a_restart(start_server, tmp_path):
    server = start_server(shutdown_timeout=0)
    path = models.saved(models.dense(), tmp_path / "m.onnx")
    with ThreadPoolExecutor(1) as pool:
        command = pool.submit(epcache_json, "compile", path, "--server", server.url, "-o", tmp_path / "out")
        server.frozen()
        server.process.terminate()
        server.process.wait()
        start_server(port=httpx.URL(server.url).port)
        assert (tmp_path / "out" / command.result()["model"]).is_file()


@pytest.mark.usefixtures("slow_steps")
def test_a_cancelled_job_can_be_run_again_where_its_files_are_kept(start_server):
    server = start_server(keep_failed_hours=1)
    job = server.submit(models.dense(), verify="load")
    ok(server.http.post(f"{job['url']}/cancel"))
    (answer,) = ok(server.http.post("/v1/matrix", json=job["order"]))["results"]
    server.http.delete(answer["manifest"])
    eventually(lambda: not server.stored(), "the kept source goes with its artifact", 30)


@pytest.mark.parametrize("hours", [1, 48])
def test_an_upload_and_a_failed_job_keep_a_file_for_the_longer_of_their_times(start_server, hours):
    server = start_server(keep_failed_hours=hours)

    def upload():
        return ok(server.http.post("/v1/uploads", content=b"no model"), 201)["sha256"]

    def hours_left():
        with contextlib.closing(sqlite3.connect(server.data / "index.sqlite")) as index:
            (until,) = index.execute("SELECT expires_at FROM holds WHERE owner = 'retry'").fetchone()
        return round((until - time.time()) / 3600)

    refused(server.http.post("/v1/builds", json={"model": upload(), "target": AVX2}), "invalid_model")
    assert hours_left() == max(hours, 24)
    upload()
    assert hours_left() == max(hours, 24)
