"""The time of a miss, beside a script that only compiles."""

import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import ours, peers, subjects, synthetic
from benchmarks.results import MIB, Result, in_turn


def run(folder: Path, rounds: int) -> Iterator[Result]:
    yield _compared(folder, "MiniLM", next(subjects.real()).path, rounds, 1.15, embed=False)
    large = synthetic.write_model(folder / "source", 512 * MIB)
    yield _compared(folder, "512 MiB, with the embedded download", large, rounds, 0.6, embed=True)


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
