"""The time of a miss, beside a script that only compiles."""

import functools
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import ours, peers, subjects, synthetic
from benchmarks.results import MIB, Result, in_turn


def run(folder: Path, rounds: int) -> Iterator[Result]:
    yield _compared(folder, "MiniLM", next(subjects.real()).path, rounds, 1.15, embed=False)
    large = synthetic.write_model(folder / "source", 512 * MIB)
    yield _compared(folder, "512 MiB, with the embedded download", large, rounds, 0.6, embed=True)


def qnn(folder: Path, rounds: int) -> Iterator[Result]:
    """The server stays, since a default miss is to find its verdicts cached."""
    model, target = next(subjects.real()).path, "qnn-htp-v73"
    sizes = [f"{name}={size}" for name, size in subjects.TOKENS.items()]
    with ours.fresh_server(folder) as server:
        miss = functools.partial(_miss, server, model, target=target, dim=sizes)
        first = miss("outputs")
        loaded, script, compared = in_turn(
            rounds,
            lambda: miss("load"),
            lambda: peers.seconds("model-compiler", model, target=target, dims=subjects.TOKENS, embed=False),
            lambda: miss("outputs"),
        )
    yield Result("a miss, QNN, MiniLM at 1×128", "s", loaded, "stock", script, 1.1)  # noqa: RUF001
    yield Result("a default miss, the same", "s", compared, "with `verify=load`", loaded, 3)
    yield Result("the same, with no verdict cached", "s", [first], "with `verify=load`", [statistics.median(loaded)])


def _miss(server: Any, model: Path, verify: str, **options: Any) -> float:
    started = time.perf_counter()
    answer = ours.compile_upload(server, model, verify=verify, **options)
    seconds = time.perf_counter() - started
    assert (answer["cache"], answer["report"]["proof"]["verified"]) == ("miss", verify)
    server.http.delete(f"/v1/artifacts/{answer['key']}").raise_for_status()
    return seconds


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
