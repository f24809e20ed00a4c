"""In which order a lone server runs its jobs, and what waiting costs."""

import asyncio
import contextlib
import json
import sqlite3
import subprocess

import psutil
import pytest

from epcache.api import job_waiter as waiting
from epcache.store.namespace.jobs import JobState
from support import models
from support.servers import AVX2, EPCACHE, Server, epcache, eventually, gone, ok, refused, sha256, step_of

pytestmark = pytest.mark.usefixtures("slow_steps")


@pytest.fixture(scope="module")
def two_slots(tmp_path_factory, slow_steps_marker):
    waits = {"queue.supervisor._DROPPED_SECONDS": 2}
    with Server(tmp_path_factory.mktemp("queue"), open=True, max_queued_jobs=5, waits=waits) as running:
        yield running


def quick(server, **keywords):
    """A job that ends in its first step."""
    return server.submit(models.dense(), dim="none=1", **keywords)


def state(server, job):
    found = ok(server.http.get(job["url"]))
    return found["status"], found["phase"]


@contextlib.contextmanager
def occupied(server, *steps):
    jobs, children = [], []
    for step in steps:
        jobs.append(server.submit(models.dense(), verify="load"))
        children.append(server.frozen(step))
    yield jobs
    for job in jobs:
        server.http.post(f"{job['url']}/cancel")
    # Otherwise the next test may take one of these for its own step.
    eventually(lambda: all(map(gone, children)), "the cancelled steps have ended")


def test_namespaces_take_turns_and_each_has_its_own_limit(two_slots):
    server = two_slots
    token = epcache("token", "create", "--namespace", "other", "--data-dir", server.data).stdout.strip()
    other = {"Authorization": f"Bearer {token}"}
    with occupied(server, "prepare", "compile") as (_, second):
        own = [quick(server) for _ in range(5)]
        refused(server.post(models.dense()), "queue_full", "5 builds", status=429)
        theirs = [quick(server, headers=other) for _ in range(2)]
        server.http.post(f"{second['url']}/cancel")  # one slot, so that the order is plain
        started = {server.finished(job)["started_at"]: "own" for job in own}
    started |= {ok(server.http.get(job["url"], headers=other))["started_at"]: "other" for job in theirs}
    assert [started[at] for at in sorted(started)] == ["own", "other", "own", "other", "own", "own", "own"]


def test_a_matrix_runs_in_parallel_and_its_builds_count_against_the_limit(two_slots):
    server, source = two_slots, models.dense().SerializeToString()
    ok(server.http.put(f"/v1/uploads/{sha256(source)}", content=source), 201)

    def matrix(*batches):
        builds = [{"model": sha256(source), "target": AVX2, "verify": "load", "dims": {"batch": n}} for n in batches]
        return server.http.post("/v1/matrix?wait=false", json={"builds": builds})

    refused(matrix(1, 2, 3, 4, 5, 6), "too_large", "max_queued_jobs")
    job = ok(matrix(1, 2, 3), 202)
    step = server.frozen("prepare")
    eventually(lambda: len(ok(server.http.get("/v1/artifacts"))["artifacts"]) == 2, "the other slot builds the rest")
    eventually(lambda: state(server, job) == ("running", "prepare"), "only the frozen build is left")
    step.resume()
    assert [each["cache"] for each in server.finished(job)["results"]] == ["miss"] * 3
    assert server.http.get(f"{job['url']}/log").text.count("== compile") == 3

    with occupied(server, "prepare", "compile"):
        waiting_job = ok(matrix(1, 2, 3, 4), 202)  # three are cached
        refused(matrix(5, 6, 7, 8, 9), "queue_full", "1 builds", status=429)
        evicted = server.finished(job)["results"][0]
        server.http.delete(evicted["manifest"])
    results = server.finished(waiting_job)["results"]
    assert ([each["cache"] for each in results], results[0]["key"]) == (["miss", "hit", "hit", "miss"], evicted["key"])


def test_one_model_under_two_names_takes_one_slot(two_slots):
    server, source = two_slots, models.dense()
    first = server.submit(source, name="first", verify="load")
    step = server.frozen()
    second, third = (server.submit(source, name=name, verify="load") for name in ("second", "third"))
    assert server.finished(quick(server))["status"] == "failed"
    assert state(server, second) == ("queued", "wait")
    ok(server.http.post(f"{first['url']}/cancel"))  # the next in line compiles
    results = [server.finished(job)["result"] for job in (second, third)]
    assert [(each["model"], each["cache"]) for each in results] == [("second.onnx", "miss"), ("third.onnx", "joined")]
    assert not step.is_running()


def test_a_job_that_waits_for_a_suspended_command_takes_no_slot(two_slots, tmp_path):
    server, source = two_slots, models.dense()
    path = models.saved(source, tmp_path / "m.onnx")
    arguments = ["compile", path, "--target", AVX2, "--verify", "load", "--data-dir", server.data, "-o", tmp_path]
    with subprocess.Popen([EPCACHE, *arguments], stdout=subprocess.DEVNULL) as command:
        step_of(command.pid, "compile")
        psutil.Process(command.pid).suspend()
        try:
            job = server.submit(source, verify="load")
            eventually(lambda: state(server, job) == ("queued", "wait"), "the job finds the command at work")
            with occupied(server, "prepare", "compile"):
                assert state(server, job) == ("queued", "wait")
        finally:
            psutil.Process(command.pid).resume()
    assert (command.returncode, server.finished(job)["result"]["cache"]) == (0, "joined")
    assert "== compile" not in server.http.get(f"{job['url']}/log").text


def test_what_another_release_stored_in_a_job_strands_nothing(two_slots):
    server = two_slots

    def change(job, edit):
        with contextlib.closing(sqlite3.connect(server.data / "index.sqlite", timeout=60)) as index, index:
            (stored,) = index.execute("SELECT record FROM jobs WHERE id = ?", [job["id"]]).fetchone()
            edit(value := json.loads(stored))
            index.execute("UPDATE jobs SET record = ? WHERE id = ?", [json.dumps(value), job["id"]])

    with occupied(server, "prepare", "compile"):
        jobs = [server.submit(models.dense(), verify="load") for _ in range(3)]
        change(jobs[0], lambda record: record["builds"][0].update(remark="can be ignored"))
        change(jobs[1], lambda record: record["builds"][0]["options"].update(sparsity=2))
        change(jobs[2], lambda record: record["builds"][0]["fingerprint"].update(plugin="0.1"))
        assert len(ok(server.http.get("/v1/jobs?status=queued"))["jobs"]) == 3
    harmless, *refusals = (server.finished(job)["problem"] for job in jobs)
    assert harmless is None
    for problem, named in zip(refusals, ["'sparsity'", "in place of 0.1"], strict=True):
        assert (problem["code"], problem["transient"], named in problem["detail"]) == ("workers_changed", True, True)


@pytest.mark.parametrize("status", ["PENDING", "ERROR"])
def test_a_workflow_that_dbos_dropped_is_run_again(two_slots, status):
    """As when the disk was full just as DBOS wrote the workflow's state."""
    server = two_slots
    (worker,) = ok(server.http.get("/v1/workers"))["workers"]
    with occupied(server, "prepare", "compile"):
        job = quick(server)
        with contextlib.closing(sqlite3.connect(server.data / "index.sqlite", timeout=60)) as index, index:
            dropped = "UPDATE workflow_status SET status = ?, executor_id = ? WHERE workflow_uuid LIKE ?"
            assert index.execute(dropped, [status, worker["id"], f"{job['id']}%"]).rowcount == 1
    assert server.finished(job)["problem"]["code"] == "unknown_dimension"


def test_any_number_of_waiters_share_one_query(monkeypatch):
    asked = []

    def states_of(_, job_ids):
        asked.append(len(job_ids))
        return dict.fromkeys(job_ids, JobState("succeeded")) if len(asked) == 2 else {}

    async def wait_for_all():
        watcher = waiting.JobWatcher(None)
        return await asyncio.gather(*(watcher.next_state(str(n % 100), JobState(), bool) for n in range(200)))

    monkeypatch.setattr(waiting, "states_of", states_of)
    assert (set(asyncio.run(wait_for_all())), asked) == ({JobState("succeeded")}, [100, 100])
