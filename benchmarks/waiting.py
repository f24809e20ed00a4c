"""What a full queue costs the others: a hit beside 1,000 waiting clients, and a job behind another tenant's 24."""

import contextlib
import json
import resource
import socket
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

from benchmarks.results import Result, in_turn
from tests.support import models
from tests.support.servers import AVX2, Server, epcache, ok, sha256

_WAITERS, _BACKLOG, _REQUESTS = 1000, 24, 300


def run(folder: Path, rounds: int) -> Iterator[Result]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    yield from _beside_waiters(folder, rounds)
    with Server(folder / "turns", open=True) as server:
        token = epcache("token", "create", "--namespace", "other", "--data-dir", server.data).stdout.strip()
        _compile_seconds(server, token, backlog=0)
        behind, alone = in_turn(
            rounds, lambda: _compile_seconds(server, token, _BACKLOG), lambda: _compile_seconds(server, token, 0)
        )
    yield Result(f"a job behind another namespace's {_BACKLOG}", "s", behind, "alone", alone)


def _beside_waiters(folder: Path, rounds: int) -> Iterator[Result]:
    source = models.dense()
    build = {"model": sha256(source.SerializeToString()), "target": AVX2, "verify": "load"}
    with Server(folder / "idle", jobs=1) as idle, Server(folder / "busy", jobs=1) as busy:
        for server in (idle, busy):
            server.compile(source, verify="load")
        with _stuck(busy), contextlib.ExitStack() as connections:
            for batch in range(1, _WAITERS + 1):
                connections.enter_context(_waiter(busy, build | {"dims": {"batch": batch}}, streams=batch % 2 == 0))
            while _queued(busy) < _WAITERS:
                time.sleep(1)
            asks: dict[str, Callable[[Any], Any]] = {
                "a hit": lambda server: server.http.post("/v1/builds", json=build),
                "`/readyz`": lambda server: server.http.get("/readyz"),
            }
            for name, ask in asks.items():
                waited, free = in_turn(rounds, lambda: _mean_ms(busy, ask), lambda: _mean_ms(idle, ask))  # noqa: B023
                yield Result(f"{name} while {_WAITERS:,} clients wait on as many jobs", "ms", waited, "idle", free, 2)


@contextlib.contextmanager
def _stuck(server: Any) -> Iterator[None]:
    """Keep the only slot taken, by stopping the launchers that its step would come from."""
    launchers = psutil.Process(server.process.pid).children()
    for each in launchers:
        each.suspend()
    try:
        server.submit(models.dense())
        yield
    finally:
        for each in launchers:
            each.resume()


def _waiter(server: Any, build: dict[str, Any], *, streams: bool) -> socket.socket:
    """Wait as the client does, on the job's events, or as curl does, on the request itself."""
    body = json.dumps(build).encode()
    request = b"POST /v1/builds HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
    if streams:
        job = ok(server.http.post("/v1/builds?wait=false", json=build), 202)
        request = f"GET {job['url']}/events HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()
    connection = socket.create_connection(("127.0.0.1", server.http.base_url.port))
    connection.sendall(request)
    return connection


def _queued(server: Any) -> int:
    return int(ok(server.http.get("/v1/overview"))["queued_jobs"])


def _mean_ms(server: Any, ask: Callable[[Any], Any]) -> float:
    times = []
    for _ in range(_REQUESTS):
        started = time.perf_counter()
        ok(ask(server))
        times.append(time.perf_counter() - started)
    return statistics.mean(times) * 1000


def _compile_seconds(server: Any, token: str, backlog: int) -> float:
    others = [server.submit(models.dense()) for _ in range(backlog)]
    started = time.perf_counter()
    server.compile(models.dense(), headers={"Authorization": f"Bearer {token}"})
    seconds = time.perf_counter() - started
    for job in reversed(others):
        server.http.post(f"{job['url']}/cancel")
    time.sleep(1)
    return seconds
