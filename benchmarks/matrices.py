"""A matrix of eight builds, beside the same builds one by one."""

import json
import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import ours
from benchmarks.results import Check, Result, in_turn
from tests.support import models
from tests.support.servers import AVX2, EPCACHE, ok, sha256

_TARGETS = [AVX2, "openvino-cpu-sse41", "qnn-htp-v73", "qnn-htp-v75"]
_LENGTHS = [32, 128]
_GOAL = 0.6


def run(folder: Path, rounds: int) -> Iterator[Result | Check]:
    with ours.fresh_server(folder) as server:
        yield from _on_a_server(server, "load", rounds)
        yield from _on_a_server(server, "outputs", min(rounds, 2))
    yield from _without_a_server(folder, min(rounds, 3))


def _on_a_server(server: Any, verify: str, rounds: int) -> Iterator[Result | Check]:
    data, results = models.minilm().read_bytes(), list[Any]()
    builds = [
        {"model": sha256(data), "target": target, "dims": {"batch_size": 1, "sequence_length": n}, "verify": verify}
        for n in _LENGTHS
        for target in _TARGETS
    ]

    def timed(batches: list[list[Any]]) -> float:
        server.http.put(f"/v1/uploads/{sha256(data)}", content=data).raise_for_status()
        started = time.perf_counter()
        answers = [ok(server.http.post("/v1/matrix", json={"builds": batch}))["results"] for batch in batches]
        seconds = time.perf_counter() - started
        results[:] = [result for answer in answers for result in answer]
        for result in results:
            assert (result["cache"], result["report"]["proof"]["verified"]) == ("miss", verify)
            server.http.delete(f"/v1/artifacts/{result['key']}").raise_for_status()
        return seconds

    timed([builds])  # which caches the verdicts on the nodes
    singly, together = in_turn(rounds, lambda: timed([[build] for build in builds]), lambda: timed([builds]))
    yield Result(f"a matrix of 8 builds, `verify={verify}`", "s", together, "one by one", singly, _GOAL)
    yield _preparations(results)


def _without_a_server(folder: Path, rounds: int) -> Iterator[Result | Check]:
    model, matrix, printed = models.minilm(), folder / "matrix.toml", list[bytes]()
    tables = [f"[builds.length{n}]\ndims = {{ batch_size = 1, sequence_length = {n} }}" for n in _LENGTHS]
    matrix.write_text("\n".join([f"model = '{model}'", f"targets = {_TARGETS}", "verify = 'load'", *tables]))
    compiles = [
        ["compile", str(model), "--target", target, "--dim=batch_size=1", f"--dim=sequence_length={n}", "--verify=load"]
        for n in _LENGTHS
        for target in _TARGETS
    ]

    def timed(commands: list[list[str]]) -> float:
        flags = ["--json", "-o", str(folder / "local/out"), "--data-dir", str(folder / "local/data")]
        started = time.perf_counter()
        # Each warns that no output was compared. With --json, an error goes to the standard output.
        printed[:] = [subprocess.check_output([EPCACHE, *each, *flags], stderr=subprocess.DEVNULL) for each in commands]
        seconds = time.perf_counter() - started
        shutil.rmtree(folder / "local")
        return seconds

    singly, together = in_turn(rounds, lambda: timed(compiles), lambda: timed([["matrix", str(matrix)]]))
    yield Result("`epcache matrix` with no server", "s", together, "8 × `epcache compile`", singly, _GOAL)  # noqa: RUF001
    yield _preparations(json.loads(printed[0])["results"])


def _preparations(results: list[Any]) -> Check:
    """A build that took another's preparation ran no step for it, and so took no heap."""
    count = sum(bool(result["report"]["phases"][0]["peak_heap_bytes"]) for result in results)
    return Check("its preparations", str(count), f"shapes: {len(_LENGTHS)}", "one each", count == len(_LENGTHS))
