"""Start and stop the serving process."""

import asyncio
import contextlib
import socket
import sys

import uvicorn

from epcache.api.app import create_app
from epcache.api.context import Context
from epcache.api.guard import is_loopback
from epcache.jobs.runner import Runner
from epcache.problems import Problem
from epcache.service import Service
from epcache.settings import Settings
from epcache.wire import DEFAULT_TOOLCHAIN


class _DrainingServer(uvicorn.Server):
    def __init__(self, context: Context) -> None:
        # Requests that wait on a job need a moment to answer after the jobs' own time is up.
        grace = int(context.service.settings.shutdown_timeout) + 2
        super().__init__(uvicorn.Config(create_app(context), lifespan="off", timeout_graceful_shutdown=grace))
        self._runner = context.runner

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        draining = asyncio.create_task(asyncio.to_thread(self._runner.drain))
        await super().shutdown(sockets)
        while not (draining.done() or self.force_exit):
            await asyncio.sleep(0.05)
        # Here, since uvicorn ends the process with the signal as soon as this returns.
        self._runner.close()
        await draining


def serve(settings: Settings) -> None:
    if not (settings.open or is_loopback(settings.host)):
        raise Problem(
            "invalid_settings",
            f"On {settings.host}, anyone who can reach the port could run compiles and download every model. "
            "If the network is trusted, say so with --open.",
        )
    with (
        _listen(settings.host, settings.port) as listener,
        contextlib.closing(Service(settings)) as service,
        service.store.locks.attempt("server") as alone,
    ):
        if not alone:
            raise Problem("invalid_settings", f"Another server uses {settings.data_dir}. Choose another --data-dir.")
        service.targets.describe(DEFAULT_TOOLCHAIN)
        runner = Runner(settings, service.store, service.targets)
        runner.start()
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        print(f"epcache is at http://{host}:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
        _DrainingServer(Context(service, runner)).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise Problem("invalid_settings", f"Cannot listen on {host} port {port}: {error.strerror}.") from None
    # asyncio sets this only on sockets that it made itself. Without it, each answer waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
