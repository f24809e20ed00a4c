"""Hits on the routes that the clients call, for real artifacts, on both kinds of store."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from benchmarks import heap, wrk
from benchmarks.results import Result, in_turn
from epcache.api.recent_hits import REPEAT_SECONDS
from epcache_client import Client
from tests.support import models
from tests.support.infrastructure import S3, Postgres, Site
from tests.support.servers import AVX2, ok

_MODELS = 100
_NEW_BODIES = 10_000
"""More than a server answers in the time for which it repeats a hit."""


def run(folder: Path, rounds: int) -> Iterator[Result]:
    with wrk.bare_route() as bare:
        with Site(folder) as site:
            yield from _measured(site, site.server(max_requests_per_minute=10**9), bare, rounds, "SQLite", 0.3)
        with closing(Postgres()) as postgres, closing(S3(folder)) as s3, Site(folder, postgres, s3) as site:
            site.worker().ready()
            server = site.server("api", max_requests_per_minute=10**9)
            yield from _measured(site, server, bare, rounds, "PostgreSQL with S3", 0.15)


def _measured(site: Any, server: Any, bare: str, rounds: int, store: str, goal: float) -> Iterator[Result]:
    resolves, matrices = _fill(site.folder, server)
    token = site.json("token", "create", "--scope", "read")["token"]
    distinct = [resolves[n % _MODELS] | {"name": f"m{n}.onnx"} for n in range(_NEW_BODIES)]
    heap.settle(server.process.pid)

    def rate(url: str, bodies: Sequence[object]) -> float:
        """Long enough for each answer to be worked out again."""
        return wrk.post(url, token, bodies, REPEAT_SECONDS).per_second

    resolve, matrix = (f"{server.url}/v1/{route}?wait=false" for route in ("resolve", "matrix"))
    loads = [(resolve, resolves), (matrix, matrices), (resolve, distinct), (bare, resolves)]
    resolving, building, first, theirs = in_turn(rounds, *(functools.partial(rate, *each) for each in loads))
    yield Result(f"hits on `/v1/resolve`, {store}", "/s", resolving, "empty route", theirs, at_least=goal)
    yield Result(f"hits on `/v1/matrix`, {store}", "/s", building, "empty route", theirs, at_least=goal)
    yield Result(f"hits on `/v1/resolve` that never repeat, {store}", "/s", first, "empty route", theirs)


def _fill(folder: Path, server: Any) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Push and compile the models. Returns what `session()` and `Client.compile` send for each."""
    builds = []
    with Client(server.url) as client:
        for n in range(_MODELS):
            (path := folder / "model.onnx").write_bytes(models.dense().SerializeToString())
            version = client.push(path, f"model{n}:1", aliases=["live"])
            builds.append({"model": version.source.model, "target": AVX2, "verify": "load"})
    results = ok(server.http.post("/v1/matrix", json={"builds": builds[: _MODELS // 2]}))["results"]
    results += ok(server.http.post("/v1/matrix", json={"builds": builds[_MODELS // 2 :]}))["results"]
    assert len({each["key"] for each in results}) == _MODELS
    built = server.manifest(results[0])["fingerprint"]
    machine = {
        "onnxruntime": built["onnxruntime"],
        "providers": {built["provider"]: built["plugin"]},
        "devices": [{"provider": built["provider"], "device": "cpu", "isa": "avx2"}],
    }
    resolves = [{"model": f"model{n}:live", "machine": machine, "verify": "load"} for n in range(_MODELS)]
    return resolves, [{"builds": [each]} for each in builds]
