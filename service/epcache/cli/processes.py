"""Start and stop a serving process or a worker."""

import asyncio
import contextlib
import ctypes
import functools
import logging
import os
import resource
import signal
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

import uvicorn

from epcache.api.app import create_app
from epcache.api.connections import Connection
from epcache.app.lifecycle import Lifecycle
from epcache.app.service import Service
from epcache.config import logs
from epcache.config.sandbox import log_sandbox
from epcache.config.settings import Settings
from epcache_base.addresses import is_loopback
from epcache_base.problems import Problem

_EXIT_SECONDS = 15
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

logger = logging.getLogger("epcache")


class _DrainingServer(uvicorn.Server):
    def __init__(self, service: Service, lifecycle: Lifecycle) -> None:
        # Requests that wait on a job need a moment to answer after the jobs' own time is up.
        grace = int(service.settings.shutdown_timeout) + 2
        app = create_app(service, lifecycle)
        connection = functools.partial(Connection, service.settings.connection_timeout)
        choices: dict[str, Any] = {"http": connection, "log_config": None, "access_log": False}
        super().__init__(uvicorn.Config(app, lifespan="off", timeout_graceful_shutdown=grace, **choices))
        self._lifecycle = lifecycle

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logger.info("Shutting down")
        self._lifecycle.drain()
        await super().shutdown(sockets)
        while not (self._lifecycle.is_drained() or self.force_exit):
            await asyncio.sleep(0.05)


def serve(settings: Settings) -> None:
    """Run the HTTP service until a signal stops it. Raises `invalid_settings` for a set-up that is unsafe or idle."""
    if not (settings.jobs or settings.database_url):
        raise Problem("invalid_settings", "With jobs = 0 nothing would compile: workers need a database_url.")
    # Each waiting client takes a descriptor, and the usual soft limit is 1,024.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    _reuse_transfer_buffers()
    with _service(settings) as service:
        if not (settings.open or is_loopback(settings.host) or service.tokens.are_in_use()):
            raise Problem(
                "invalid_settings",
                f"On {settings.host}, anyone who can reach the port could run compiles and download every model. "
                "Make a token first, with `epcache token create`; or, if the network is trusted, say so with --open.",
            )
        if settings.open and service.tokens.are_in_use():
            logger.warning("The server is open: in spite of the tokens, a request without one is let in")
        with _listen(settings.host, settings.port) as listener, _lifecycle(service) as lifecycle:
            host = f"[{settings.host}]" if ":" in settings.host else settings.host
            logger.info("epcache is at http://%s:%d", host, listener.getsockname()[1])
            _DrainingServer(service, lifecycle).run([listener])


def work(settings: Settings) -> None:
    """Run a fleet's worker until a signal stops it. Raises `invalid_settings` outside a fleet."""
    if not (settings.database_url and settings.jobs):
        raise Problem("invalid_settings", "A worker needs a database_url, a store_url, and jobs above 0.")
    with _service(settings) as service, _lifecycle(service) as lifecycle:
        signals: list[int] = []
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda received, _: signals.append(received))
        while not signals:
            time.sleep(0.1)
        logger.info("Shutting down")
        lifecycle.drain()
        while not (lifecycle.is_drained() or signal.SIGINT in signals[1:]):
            time.sleep(0.05)


def _reuse_transfer_buffers() -> None:
    """Have glibc keep a few freed megabytes. By default it returns each, so an upload keeps faulting pages in."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 2 << 20)
    libc.mallopt(_M_TRIM_THRESHOLD, 8 << 20)


@contextlib.contextmanager
def _service(settings: Settings) -> Iterator[Service]:
    logs.configure(settings.log_format)
    log_sandbox(settings)
    with contextlib.closing(Service(settings)) as service, service.store.local_locks.attempt("server") as alone:
        if not (alone or settings.database_url):
            raise Problem("invalid_settings", f"Another server uses {settings.data_dir}. Choose another --data-dir.")
        yield service


@contextlib.contextmanager
def _lifecycle(service: Service) -> Iterator[Lifecycle]:
    lifecycle = Lifecycle(service)
    try:
        yield lifecycle
    finally:
        # A thread of DBOS's that waits, as for the database in an outage, would keep the interpreter from ending.
        watchdog = threading.Timer(_EXIT_SECONDS, os._exit, [0])
        watchdog.daemon = True
        watchdog.start()
        lifecycle.close()


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise Problem("invalid_settings", f"Cannot listen on {host} port {port}: {error.strerror}.") from None
    # asyncio sets this only on sockets that it made itself. Without it, each answer waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
