"""This release and the one before it on one index, in both directions."""

import json
import subprocess
import sys

import pytest

from epcache.domain.keys import PIPELINE_VERSION
from support import models, releases, stock
from support.servers import AVX2, environment, epcache_json, eventually, ok, refused

RELEASED_CLIENT = """
import json, sys, httpx, epcache_client as c
assert not hasattr(c, "CompileResult")
url, path, out = sys.argv[1:]
with c.Client(url) as client:
    client.push(path, "rolling:1", verify="load")
    answer = client.resolve(c.Wish(model="rolling", target="openvino-cpu-avx2"))
    client.save(answer, out)
    jobs = [c.Job.model_validate(each) for each in httpx.get(f"{url}/v1/jobs", trust_env=False).json()["jobs"]]
    c.ModelVersion.model_validate(httpx.get(f"{url}/v1/models/rolling", trust_env=False).json())
    print(json.dumps({"model": answer.model, "pipeline": httpx.get(url + answer.manifest).json()["pipeline"]}))
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory, slow_steps_marker):
    return releases.unpack(tmp_path_factory.mktemp("release"))


def pipeline_of(api, job):
    ended = api.finished(job)
    assert ended["status"] == "succeeded", ended["problem"]
    return api.manifest(ended["result"])["pipeline"]


def stop(process):
    process.process.terminate()
    assert process.process.wait() == 0


@pytest.mark.usefixtures("slow_steps")
def test_a_fleet_is_upgraded_one_process_at_a_time_and_rolled_back(fleet, released, tmp_path):
    old_worker, old_api = fleet.worker("--jobs", 1, shutdown_timeout=0, **released), fleet.server("old", **released)
    old_worker.ready()
    running = old_api.submit(models.dense(), verify="load")
    step = old_worker.frozen()

    # The new server migrates the index under them, and has only the released worker.
    api, source = fleet.server(), models.dense()
    refused(api.post(models.dense(), cpu="Tanh"), "no_worker", "does not know 'cpu'", status=503)
    step.resume()
    command = [
        sys.executable,
        "-c",
        RELEASED_CLIENT,
        api.url,
        models.saved(source, tmp_path / "m.onnx"),
        tmp_path / "out",
    ]
    seen = json.loads(subprocess.check_output(command, env=environment(**released), cwd=tmp_path))
    assert (seen["pipeline"], pipeline_of(api, running)) == (1, 1)
    stock.assert_runs_like(source, models.feed(), tmp_path / "out" / seen["model"])

    # A new worker leaves the released one its running job, and takes what either server accepts.
    running = api.submit(models.dense(), verify="load")
    step = old_worker.frozen()
    worker = fleet.worker("--jobs", 1, shutdown_timeout=0).ready()
    later = [old_api.submit(models.dense(), verify="load"), api.submit(models.dense(), verify="load", cpu="Tanh")]
    assert [pipeline_of(api, job) for job in later] == [PIPELINE_VERSION] * 2
    assert [job["status"] for job in ok(old_api.http.get("/v1/jobs"))["jobs"]].count("running") == 1
    stop(old_worker)
    assert pipeline_of(api, running) == PIPELINE_VERSION

    # Back again, with one job running and two waiting.
    epcache_json("model", "push", tmp_path / "m.onnx", "rolling:2", "--memory-budget", "1GiB", server=api.url)
    running = api.submit(models.dense(), verify="load")
    worker.frozen()
    plain, guarded = api.submit(models.dense(), verify="load"), api.submit(models.dense(), verify="load", cpu="Tanh")
    stop(api), stop(worker)
    fleet.worker(**released).ready()
    assert [old_api.finished(job)["status"] for job in (running, plain)] == ["succeeded"] * 2
    assert ok(old_api.http.get(guarded["url"]))["status"] == "queued"  # it would drop the option
    assert len(ok(old_api.http.get("/v1/models"))["models"]) == 2

    # And forward, which finds that job and the version's budget as they were.
    api = fleet.server()
    fleet.worker()
    assert api.finished(guarded)["result"]["report"]["nodes_on_cpu"] > 0
    assert ok(api.http.get("/v1/models/rolling:2"))["defaults"]["memory_budget"] == 1 << 30
    eventually(lambda: not ok(api.http.get("/v1/jobs?status=queued"))["jobs"], "nothing is stranded")


@pytest.mark.usefixtures("slow_steps")
def test_a_lone_server_is_rolled_back_with_its_jobs(start_server, released):
    server = start_server(jobs=1)
    running = server.submit(models.dense(), verify="load")
    server.frozen()
    guarded = server.submit(models.dense(), verify="load", cpu="Tanh")
    server.process.kill()

    old = start_server(**released)

    result = old.finished(running)["result"]
    assert (result["target"], "of-a-later-epcache" in old.finished(guarded)["problem"]["detail"]) == (AVX2, True)
