"""A large fleet on both kinds of store: machines that all differ, their reports, and the answer that sums them up."""

import concurrent.futures
import functools
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import httpx
import psutil

from benchmarks import heap, wrk
from benchmarks.results import Result, in_turn
from epcache.api.recent_hits import REPEAT_SECONDS
from epcache.config.settings import Settings
from epcache.store.namespace.reports import Received, store_reports
from epcache.store.store import open_database
from epcache_client.protocol.fleet import MachineReport
from tests.support import fleets, models
from tests.support.infrastructure import S3, Postgres, Site
from tests.support.servers import AVX2, Server, ok

_MACHINES, _KINDS, _DOWNLOADS = 50_000, 20, 1000


def run(folder: Path, rounds: int) -> Iterator[Result]:
    with wrk.bare_route() as bare:
        with Site(folder) as site:
            yield from _Fleet(site, "SQLite").measured(bare, rounds, 0.2)
        with closing(Postgres()) as postgres, closing(S3(folder)) as s3, Site(folder, postgres, s3) as site:
            site.worker().ready()
            yield from _Fleet(site, "PostgreSQL with S3").measured(bare, rounds, 0.1)


def bundle_files(folder: Path, rounds: int) -> Iterator[Result]:
    """The server's CPU time for each small file of a folder."""
    with Server(folder, max_requests_per_minute=10**9) as server:
        process = psutil.Process(server.process.pid)

        def urls_of(count: int) -> list[str]:
            files = {f"voices/{n}.txt": b"%d" % n for n in range(count)} | {
                "m.onnx": models.dense().SerializeToString()
            }
            query = {"target": AVX2, "verify": "load"}
            bundle = ok(server.http.post("/v1/bundles", content=models.tar(files), params=query))
            return [each["url"] for each in bundle["files"] if each["name"].startswith("voices/")]

        def milliseconds(urls: list[str]) -> float:
            before = sum(process.cpu_times()[:2])
            for number in range(_DOWNLOADS):
                server.http.get(urls[number % len(urls)]).raise_for_status()
            return float(sum(process.cpu_times()[:2]) - before) / _DOWNLOADS * 1000

        many, few = in_turn(rounds, *(functools.partial(milliseconds, urls_of(count)) for count in (2000, 200)))
        yield Result("CPU time for a file of a bundle of 2,000", "ms", many, "of 200", few, 1.2)


class _Fleet:
    def __init__(self, site: Any, store: str) -> None:
        self._site, self._store = site, store
        self._server = site.server(max_requests_per_minute=10**9)
        self._admin, self._token = (
            site.json("token", "create", "--scope", each)["token"] for each in ("admin", "device")
        )
        self._http = self._server.http
        self._http.headers.update(fleets.bearer(self._admin))
        self._results = {name: self._rolled_out(name) for name in ("small", "large", "live")}
        self._machine = fleets.laptop(self._http, self._results["live"])

    def measured(self, bare: str, rounds: int, goal: float) -> Iterator[Result]:
        resolves = [{"model": "live:prod", "machine": self._described(n)} for n in range(_MACHINES)]
        reports = [self._report("live", n) for n in range(_MACHINES)]
        heap.settle(self._server.process.pid)

        def rate(url: str, bodies: list[Any]) -> float:
            return wrk.post(url, self._token, bodies, REPEAT_SECONDS, with_ids=True).per_second

        loads = [
            (f"{self._server.url}/v1/resolve", resolves),
            (f"{self._server.url}/v1/reports", reports),
            (bare, resolves),
        ]
        hits, taken, theirs = in_turn(rounds, *(functools.partial(rate, *each) for each in loads))
        yield Result(
            f"`/v1/resolve` from machines that all differ, {self._store}",
            "/s",
            hits,
            "empty route",
            theirs,
            at_least=goal,
        )
        yield Result(f"reports, {self._store}", "/s", taken, "empty route", theirs, at_least=0.2)

        self._simulate("small", 10_000)
        self._simulate("large", 100_000)
        many, few = in_turn(rounds, *(functools.partial(self._seconds_to_sum_up, each) for each in ("large", "small")))
        yield Result(f"`GET /v1/fleet` with 100,000 machines, {self._store}", "s", many, "with 10,000", few, 10)
        busy, idle = in_turn(rounds, lambda: self._hit_while_summing_up(resolves[0]), lambda: self._hit(resolves[0]))
        yield Result(f"a hit meanwhile, {self._store}", "ms", busy, "idle", idle, 2)

    def _rolled_out(self, name: str) -> Any:
        """Release one version, start a rollout of another, and return the latter's result."""
        for number, aliases in ((1, ["prod"]), (2, [])):
            ok(fleets.push(self._http, f"{name}:{number}", models.dense(), aliases=aliases))
            result = fleets.build(self._http, f"{name}:{number}")
        ok(self._http.put(f"/v1/aliases/{name}:prod", json={"version": "2", "percent": 50}))
        return result

    def _described(self, number: int) -> Any:
        details = {"DEVICE_LUID": f"{number:016x}", "DRIVER": str(number % _KINDS)}
        return self._machine | {"devices": [self._machine["devices"][0] | {"details": details}]}

    def _report(self, name: str, number: int) -> dict[str, Any]:
        runs = {field: self._results[name][field] for field in ("version", "key", "target")}
        own = {"id": f"{number:032x}", "machine": self._described(number), "load_seconds": number % 7 / 10}
        return {"model": f"{name}:prod", "origin": "cache", "self_test": "passed", **runs, **own}

    def _simulate(self, name: str, count: int) -> None:
        shared = {key: value for key, value in self._site.settings.items() if key.islower()}
        settings = Settings(data_dir=self._site.data, **shared)
        with closing(open_database(settings)) as database:
            for first in range(0, count, 2000):
                reports = (MachineReport(**self._report(name, n)) for n in range(first, first + 2000))
                store_reports(database, settings, [Received.of(each, "default", may_compile=False) for each in reports])

    def _seconds_to_sum_up(self, name: str) -> float:
        started = time.perf_counter()
        assert len(ok(self._http.get("/v1/fleet", params={"model": name}))["rows"]) == _KINDS
        return time.perf_counter() - started

    def _hit(self, body: object) -> float:
        with httpx.Client(base_url=self._server.url, headers=fleets.bearer(self._token), trust_env=False) as http:
            replies = [http.post("/v1/resolve", json=body).raise_for_status() for _ in range(1000)]
        return statistics.mean(each.elapsed.total_seconds() for each in replies) * 1000

    def _hit_while_summing_up(self, body: object) -> float:
        is_done = threading.Event()

        def keep_asking() -> None:
            while not is_done.is_set():
                self._seconds_to_sum_up("large")

        with concurrent.futures.ThreadPoolExecutor() as pool:
            asking = pool.submit(keep_asking)
            try:
                return self._hit(body)
            finally:
                is_done.set()
                asking.result()
