"""What it costs to compile on an agent, over loopback."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import heap, ours, peers, subjects
from benchmarks.results import MIB, Result, in_turn
from tests.support import models
from tests.support.agents import Agent, new_token
from tests.support.servers import Server

TARGET = "qnn-htp-v73"


def run(folder: Path, rounds: int) -> Iterator[Result]:
    model, dims = models.minilm(), [f"{name}={size}" for name, size in subjects.TOKENS.items()]

    def miss(server: Any, verify: str) -> float:
        started = time.perf_counter()
        answer = ours.compile_upload(server, model, target=TARGET, dim=dims, verify=verify)
        seconds = time.perf_counter() - started
        assert (answer["cache"], answer["report"]["proof"]["verified"]) == ("miss", verify)
        server.http.delete(answer["manifest"]).raise_for_status()
        return seconds

    with (
        Server(folder / "own") as own,
        Server(folder / "lacking", open=True, worker_targets=["openvino-*"]) as lacking,
        Agent(folder / "agent", lacking.url, new_token(lacking.data)).ready() as agent,
    ):
        remote, local = in_turn(2, lambda: miss(lacking, "outputs"), lambda: miss(own, "outputs"))
        yield Result("a default miss, MiniLM, QNN, with no verdict cached", "s", remote[:1], "a worker", local[:1])
        yield Result("the same, with the verdicts", "s", remote[1:], "a worker", local[1:])
        remote, local = in_turn(rounds, lambda: miss(lacking, "load"), lambda: miss(own, "load"))
        yield Result("with `verify=load`", "s", remote, "a worker", local)
        with heap.watch(agent.process.pid) as on_agent, heap.watch(lacking.process.pid) as on_server:
            miss(lacking, "load")
    stock = [peers.growth("model-compiler", model, target=TARGET, dims=subjects.TOKENS)]
    yield Result("heap of the agent, with its child's imports", "MiB", [on_agent.growth / MIB], "stock", stock, 1)
    yield Result("heap of the server meanwhile", "MiB", [on_server.growth / MIB], "stock", stock, 1)
