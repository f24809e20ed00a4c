"""A worker: it announces its targets, and runs the jobs that its pool's DBOS queue hands it."""

import contextlib
import logging
import secrets
import socket
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime

from dbos import DBOS, DBOSPortableJSONSerializer, SetWorkflowID
from dbos import DBOSConfig as Config

from epcache.app.service import Service
from epcache.config import logs
from epcache.domain.errors import Outage, Problem
from epcache.domain.keys import PIPELINE_VERSION, digest_of
from epcache.domain.routing import fingerprint_for, need_of, route_jobs
from epcache.store.database import postgres_url, sqlite_url
from epcache.store.fleet import Offers
from epcache.worker.admission import Admission
from epcache.worker.catalog import LocalCatalog
from epcache.worker.context import WorkerContext
from epcache.worker.execution import Execution
from epcache.worker.launchers import launcher_for
from epcache.worker.toolchains import Toolchains
from epcache_client.spec import DEFAULT_TOOLCHAIN
from epcache_client.wire import Build

_POLL_SECONDS = 0.25
_TICKET_SECONDS = 30 * 24 * 3600

logger = logging.getLogger("epcache")


class Worker:
    """DBOS is a singleton, so a process has one of these."""

    def __init__(
        self, service: Service, draining: threading.Event, stopped: threading.Event, on_end: Callable[[str], None]
    ) -> None:
        settings = self._settings = service.settings
        self._service = service
        self._on_end = on_end
        self._alone = not service.store.database.is_shared
        self._offers = _offers(service.local_catalog)
        self._pool = digest_of([self._offers, settings.jobs, settings.worker_memory, PIPELINE_VERSION])[:24]
        admission, catalog = Admission(settings.worker_memory), service.local_catalog
        self._place = WorkerContext(secrets.token_hex(8), catalog, self._can_build, admission, draining, stopped)
        limits = {"jobs": settings.jobs, "memory": settings.worker_memory, "draining": False}
        self._row = {"id": self._place.id, "pool": self._pool, "host": socket.gethostname(), **limits}
        self._running: set[object] = set()
        self._woken = threading.Event()
        self._router = threading.Thread(target=self._route, daemon=True)
        self._workflow = DBOS.workflow(name="job", max_recovery_attempts=None)(self._job_function())

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    def start(self) -> None:
        self._service.store.blobs.ping()
        for kind in ("prepare", "native"):  # the probe has started the third
            with contextlib.suppress(OSError):
                launcher_for(self._settings, Toolchains(self._settings.data_dir).get(DEFAULT_TOOLCHAIN), kind)
        DBOS(config=self._config())
        DBOS.listen_queues([self._pool])
        DBOS.launch()
        DBOS.register_queue(self._pool, worker_concurrency=self._settings.jobs, polling_interval_sec=_POLL_SECONDS)
        if self._alone:
            self._service.fleet.remove_all()
        self._service.fleet.join(self._row, self._offers)
        self._router.start()
        logger.info("The worker takes jobs", extra={"worker": self._place.id, "pool": self._pool})

    def wake(self) -> None:
        self._woken.set()

    def stop_taking_jobs(self) -> None:
        self._row["draining"] = True

    def close(self) -> None:
        """Call it once `stopped` is set."""
        self.wake()
        while self._running:
            time.sleep(0.01)
        with contextlib.suppress(Outage, OSError):
            self._service.fleet.leave(self._place.id)
        DBOS.destroy()

    def forget_old_tickets(self) -> None:
        before = datetime.fromtimestamp(time.time() - _TICKET_SECONDS, UTC).isoformat()
        old = DBOS.list_workflows(end_time=before, status="SUCCESS", limit=10_000, load_input=False, load_output=False)
        DBOS.delete_workflows([each.workflow_id for each in old])

    def _config(self) -> Config:
        shared = self._settings.database_url
        url = (
            postgres_url(shared.get_secret_value()) if shared else sqlite_url(self._settings.data_dir / "queue.sqlite")
        )
        return {
            "name": "epcache",
            "system_database_url": url.render_as_string(hide_password=False),
            "sys_db_pool_size": 4,
            "use_listen_notify": False,
            # Fixed, or an upgrade would strand the queued jobs.
            "application_version": "1",
            "executor_id": self._place.id,
            "serializer": DBOSPortableJSONSerializer(),
            "log_level": "WARNING",
        }

    def _can_build(self, build: Build) -> bool:
        return self._alone or fingerprint_for(need_of(build), self._offers) is not None

    def _job_function(self) -> Callable[[str, str], None]:
        def job(namespace: str, job_id: str) -> None:
            self._running.add(ticket := object())
            try:
                logs.about(job_id=job_id)
                Execution(self._place, self._service.cache(namespace), job_id).run()
            finally:
                self._running.discard(ticket)
                self._on_end(job_id)
                self.wake()

        return job

    def _route(self) -> None:
        while not self._place.draining.is_set():
            self._woken.clear()
            try:
                if not self._alone:
                    self._service.fleet.remove_dead()
                route_jobs(self._service.fleet, self._enqueue, self._pool if self._alone else None)
            except (Outage, OSError):
                time.sleep(1)
            except Exception:
                logger.exception("Jobs cannot be routed")
                time.sleep(1)
            self._woken.wait(2 if self._alone else _POLL_SECONDS)

    def _enqueue(self, pool: str, namespace: str, job_id: str, routing_round: int) -> None:
        with SetWorkflowID(f"{job_id}-{routing_round}-{pool}"):
            DBOS.enqueue_workflow(pool, self._workflow, namespace, job_id)
        if pool == self._pool:
            DBOS.wake_queue(pool)


def _offers(catalog: LocalCatalog) -> Offers:
    offers = {DEFAULT_TOOLCHAIN: catalog.offer(DEFAULT_TOOLCHAIN)}
    for name in catalog.toolchains()[1:]:
        try:
            offers[name] = catalog.offer(name)
        except Problem as problem:
            logger.warning(problem.detail)
    return offers
