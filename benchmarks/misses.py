"""The time of a miss, beside a script that only compiles."""

import io
import os
import subprocess
import tarfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import ours, peers, subjects, synthetic
from benchmarks.results import MIB, Result, in_turn
from epcache.domain.keys import PIPELINE_VERSION
from tests.support.servers import Server

_BEFORE_REPAIRS = "524916f"
"""The last release whose proof was two generated inputs and nothing else."""


def run(folder: Path, rounds: int) -> Iterator[Result]:
    yield _compared(folder, "MiniLM", next(subjects.real()).path, rounds, 1.15, embed=False)
    large = synthetic.write_model(folder / "source", 512 * MIB)
    yield _compared(folder, "512 MiB, with the embedded download", large, rounds, 0.6, embed=True)


def qnn(folder: Path, rounds: int) -> Iterator[Result]:
    """The server stays, since a default miss is to find its verdicts cached."""
    model, target = next(subjects.real()).path, "qnn-htp-v73"
    sizes = [f"{name}={size}" for name, size in subjects.TOKENS.items()]

    def miss(server: Any, verify: str) -> float:
        started = time.perf_counter()
        answer = ours.compile_upload(server, model, target=target, dim=sizes, verify=verify)
        seconds = time.perf_counter() - started
        assert (answer["cache"], answer["report"]["proof"]["verified"]) == ("miss", verify)
        server.http.delete(f"/v1/artifacts/{answer['key']}").raise_for_status()
        return seconds

    with ours.fresh_server(folder) as server:
        miss(server, "outputs")
        loaded, script, compared = in_turn(
            rounds,
            lambda: miss(server, "load"),
            lambda: peers.seconds("model-compiler", model, target=target, dims=subjects.TOKENS, embed=False),
            lambda: miss(server, "outputs"),
        )
    yield Result("a miss, QNN, MiniLM at 1×128", "s", loaded, "stock", script, 1.1)  # noqa: RUF001
    yield Result("a default miss, the same", "s", compared, "with `verify=load`", loaded, 3)


def default_miss(folder: Path, rounds: int) -> Iterator[Result]:
    """What a sound model pays for the stronger proof, once the verdicts on its nodes are cached."""
    model, release = next(subjects.real()).path, folder / "release"
    archive = subprocess.check_output(["git", "archive", _BEFORE_REPAIRS], cwd=Path(__file__).parents[1])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(release, filter="data")
    path = os.pathsep.join(str(release / part) for part in (".", "service", "client"))

    def miss(server: Any, pipeline: int) -> float:
        started = time.perf_counter()
        answer = ours.compile_upload(server, model)
        seconds = time.perf_counter() - started
        assert (answer["cache"], answer["report"]["proof"]["verified"]) == ("miss", "outputs")
        assert server.manifest(answer).get("pipeline", 1) == pipeline
        server.http.delete(f"/v1/artifacts/{answer['key']}").raise_for_status()
        return seconds

    with Server(folder / "new") as new, Server(folder / "old", PYTHONPATH=path) as old:
        own, theirs = in_turn(rounds + 1, lambda: miss(new, PIPELINE_VERSION), lambda: miss(old, 1))
    peer = f"release {_BEFORE_REPAIRS}"
    yield Result("a default miss, MiniLM", "s", own[1:], peer, theirs[1:], 1.3)
    yield Result("the same, with no verdict cached", "s", own[:1], peer, theirs[:1])


def _compared(folder: Path, name: str, model: Path, rounds: int, goal: float, *, embed: bool) -> Result:
    def miss() -> float:
        with ours.fresh_server(folder) as server:
            started = time.perf_counter()
            answer = ours.compile_upload(server, model, verify="load", embed=embed)
            if embed:
                ours.download(server, answer)
            assert (answer["cache"], answer["report"]["proof"]["verified"]) == ("miss", "load")
            return time.perf_counter() - started

    own, script = in_turn(rounds, miss, lambda: peers.seconds(peers.STOCK_WAY, model, embed=embed))
    return Result(f"a miss, {name}", "s", own, "stock", script, goal)
