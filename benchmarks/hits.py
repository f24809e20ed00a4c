"""Hits by digest under wrk, with a token, in a small index and a large one."""

import contextlib
import functools
import json
import sqlite3
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import heap, ours, wrk
from benchmarks.results import Result, in_turn
from epcache.domain.keys import request_keys
from epcache.domain.targets import Plan
from epcache_base.digests import digest_of
from epcache_client.protocol.builds import Build
from tests.support import models
from tests.support.servers import AVX2, Server, epcache, sha256

_HOT = 100


class Index:
    """A data folder with one real artifact, and many rows like it. Each has a source of its own."""

    def __init__(self, folder: Path, count: int) -> None:
        self.folder, self._count = folder, count
        with Server(folder) as server:
            manifest = server.manifest(server.compile(models.dense(), verify="load"))
        self.token = epcache("token", "create", "--data-dir", server.data).stdout.strip()
        recipe: Any = {
            "target": {"name": AVX2, "fingerprint": manifest["fingerprint"]},
            "precision": "f32",
            "options": {},
        }
        stored = [each["sha256"] for each in (*manifest["files"], manifest["embedded"]["frame"])]
        self._bodies = [{"model": digest_of(n), "target": AVX2, "verify": "load"} for n in range(count - 1)]
        with contextlib.closing(sqlite3.connect(server.data / "index.sqlite")) as index, index:
            for body in self._bodies:
                key, (request,) = digest_of(body), request_keys([Plan(Build.model_validate(body), recipe)])
                text = json.dumps(manifest | {"key": key})
                _insert(index, "artifacts", key=key, manifest=text, used_at=time.time(), pinned=False, target=AVX2)
                _insert(index, "aliases", request_key=request, key=key)
                _insert(index, "blobs", digest=body["model"], size=1, stamp="1")
                _insert(index, "holds", digest=body["model"], owner=f"source:{key}")
                for digest in stored:
                    _insert(index, "holds", digest=digest, owner=f"artifact:{key}")

    def server(self) -> Any:
        return Server(self.folder, max_requests_per_minute=10**9)

    def seconds_to_start(self) -> float:
        started = time.perf_counter()
        with self.server():
            return time.perf_counter() - started

    def load(self, server: Any) -> wrk.Load:
        """The requests go round a hundred artifacts."""
        return wrk.post(f"{server.url}/v1/builds", self.token, self._bodies[:: self._count // _HOT])


def run(folder: Path, rounds: int) -> Iterator[Result]:
    small, large = Index(folder / "small", 100), Index(folder / "large", 100_000)
    with small.server() as server, large.server() as other:
        for each, index in ((server, small), (other, large)):
            heap.settle(each.process.pid)
            index.load(each)
        own, among_many = in_turn(rounds, lambda: small.load(server).per_second, lambda: large.load(other).per_second)
        yield Result("hits among 100,000 artifacts", "/s", among_many, "among 100", own, at_least=round(1 / 1.2, 3))
        (upload := folder / "upload").write_bytes(b"")
        with upload.open("r+b") as file:
            file.truncate(16 << 30)  # a hole, which outlasts the measure
        busy, idle = in_turn(
            rounds, functools.partial(_p99_during, upload, small, server), lambda: small.load(server).p99_ms
        )
        yield Result("p99 of a hit during an upload", "ms", busy, "idle", idle, 2)
    many, few = in_turn(min(rounds, 3), large.seconds_to_start, small.seconds_to_start)
    yield Result("start-up with 100,000 artifacts", "s", many, "with 100", few, 1.2)


def _insert(index: sqlite3.Connection, table: str, **row: object) -> None:
    columns, places = ", ".join(row), ", ".join(f":{name}" for name in row)
    index.execute(f"INSERT INTO {table} (namespace, {columns}) VALUES ('default', {places})", row)


def _p99_during(upload: Path, index: Index, server: Any) -> float:
    command = ours.curl(
        "-H", f"Authorization: Bearer {index.token}", "-T", upload, f"{server.url}/v1/uploads/{sha256(b'')}"
    )
    with subprocess.Popen(command) as sender:
        try:
            p99 = index.load(server).p99_ms
            assert sender.poll() is None
        finally:
            sender.terminate()
    time.sleep(1)
    return p99
