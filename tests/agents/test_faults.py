"""Agents come and go."""

import contextlib
import signal

import pytest

from support import models
from support.agents import Agent, new_token
from support.proxy import Proxy
from support.servers import epcache, eventually, gone, ok, refused

V73 = "qnn-htp-v73"
MIB = 1 << 20


def submit(server, width=models.WIDTH, verify="load"):
    # Each further kind of node is screened on the agent, in many round trips.
    return server.submit(models.dense(width=width, batch=1, activation="Identity"), target=V73, verify=verify)


def builder_of(server, job):
    ended = server.finished(job)
    assert ended["status"] == "succeeded", ended["problem"]
    return server.manifest(ended["result"])["built_by"]["name"]


def log_of(server, job):
    return server.http.get(f"{job['url']}/log").text


@contextlib.contextmanager
def held_in(stage, agent, proxy, server):
    """Yields a job whose agent has come to that stage, and goes no further."""
    if stage in ("compile", "run"):
        with agent.doing(f"pause-{stage}"):
            job = submit(server, verify="outputs" if stage == "run" else "load")
            yield job, agent.paused_child()
        return
    direction = "down" if stage == "download" else "up"
    proxy.faults[direction] = (proxy.passed[direction] + MIB // 2, "hold")
    job = submit(server, width=1024)
    proxy.holding.wait()
    yield job, None
    proxy.release()


@pytest.mark.parametrize(
    ("stage", "fault"), [("download", "kill"), ("compile", "freeze"), ("upload", "freeze"), ("run", "kill")]
)
def test_the_task_of_an_agent_that_is_lost_goes_to_another(server, start_agent, stage, fault):
    with contextlib.closing(Proxy(server.url)) as proxy:
        first = start_agent("first", url=proxy.url).ready()
        with held_in(stage, first, proxy, server) as (job, child):
            assert first.files()
            first.process.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
            second = start_agent("second", "--work-dir", first.work)
            assert builder_of(server, job) == "second"
        assert "The agent 'first' has stopped, or has been silent" in log_of(server, job)
        result = server.finished(job)["result"]
        manifest = server.manifest(result)
        if fault == "freeze":  # it wakes with an answer that nobody wants, and is of use again
            first.process.send_signal(signal.SIGCONT)
            second.process.terminate()
            second.ended()
            assert builder_of(server, submit(server)) == "first"
        eventually(lambda: not first.files() and (child is None or gone(child)), "nothing is left on the machine")
        assert (server.manifest(result), manifest["disproofs"]) == (manifest, [])


def test_transfers_resume(server, start_agent):
    with contextlib.closing(Proxy(server.url)) as proxy:
        start_agent("laptop", url=proxy.url).ready()
        # The weights have 81 MiB. The blob has half of that, goes in two parts, and is not fetched again for the proof.
        proxy.faults = {"down": (60 * MIB, "cut"), "up": (36 * MIB, "cut")}
        job = server.submit(models.dense(layers=9, width=1536, batch=1), target=V73, verify="load")
        assert builder_of(server, job) == "laptop"
        assert (proxy.faults, "The agent 'laptop'" in log_of(server, job)) == ({}, False)
        assert (proxy.passed["down"] < 90 * MIB, proxy.passed["up"] < 52 * MIB) == (True, True), proxy.passed


def test_a_full_disk_or_a_revoked_token_hands_the_task_on(server, start_agent):
    """The disk has room for the 4 MiB of weights, and not for the blob."""
    full = start_agent("full", "--target", V73, disk="5m").ready()
    problem = server.finished(submit(server, width=1024))["problem"]
    assert (problem["code"], "MiB free (--work-dir)" in problem["detail"]) == ("no_worker", True), problem
    with full.doing("pause-compile"):
        job = submit(server)
        full.paused_child()
        start_agent("other").ready()
        epcache("token", "revoke", full.token_id, "--data-dir", server.data)
        assert builder_of(server, job) == "other"


def test_a_crash_or_a_limit_costs_one_task(server, start_agent):
    agent = start_agent("laptop").ready()
    with agent.doing("crash-compile"):
        problem = server.finished(submit(server))["problem"]
    assert (problem["code"], "on the agent 'laptop'" in problem["detail"]) == ("nothing_compiled", True), problem
    with agent.doing("pause-compile"):
        job = submit(server)
        agent.paused_child().kill()
        assert server.finished(job)["problem"]["code"] == "interrupted"
    with agent.doing("pause-compile"):
        job, child = submit(server), agent.paused_child()
        ok(server.http.post(f"{job['url']}/cancel"))
        eventually(lambda: gone(child) and not agent.files(), "the work ends with its job")
    assert builder_of(server, submit(server)) == "laptop"

    with agent.doing("pause-compile"):
        job, child = submit(server), agent.paused_child()
        agent.process.terminate()
        assert (agent.ended()[0], gone(child), list(agent.work.iterdir())) == (0, True, [])
    eventually(lambda: ok(server.http.get(job["url"]))["phase"] == "agent", "the job waits for an agent")
    small = start_agent("small", "--memory", "20MiB")
    problem = server.finished(job)["problem"]
    assert (problem["code"], "20 MiB of memory on the agent 'small'" in problem["detail"]) == ("out_of_memory", True)
    small.process.terminate()
    small.ended()

    with start_agent("slow", "--timeout", 8).ready().doing("pause-compile"):
        problem = server.finished(submit(server))["problem"]
    assert (problem["code"], "--timeout" in problem["detail"]) == ("timeout", True)


def test_in_a_fleet_a_task_outlasts_its_worker_and_waits_for_an_agent_within_a_limit(fleet, tmp_path):
    settings = {"open": True, "agent_wait": 5, "worker_targets": ["openvino-*"]}
    doomed, api = fleet.worker(**settings), fleet.server(**settings)
    token = new_token(api.data, database_url=fleet.settings["database_url"], store_url=fleet.settings["store_url"])
    with Agent(tmp_path / "laptop", api.url, token) as agent:
        doomed.ready(), agent.ready()
        with agent.doing("pause-compile"):
            job, child = submit(api), agent.paused_child()
            doomed.process.kill()
            fleet.worker(**settings)
            eventually(lambda: gone(child), "the agent gives up the dead worker's call")
        assert builder_of(api, job) == "laptop"
        with agent.doing("pause-compile"):
            job = submit(api)
            agent.paused_child()
            agent.process.terminate()
            problem = api.finished(job)["problem"]
    assert (problem["code"], "agent_wait" in problem["detail"], "'laptop'" in problem["detail"]) == (
        "no_worker",
        True,
        True,
    )
    refused(api.post(models.dense(batch=1), target=V73), "no_worker", "agent_wait", status=503)
