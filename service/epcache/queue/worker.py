"""A worker: it announces its targets, and runs the workflows that its pool's DBOS queue hands it."""

import contextlib
import logging
import secrets
import socket
import threading
import time
from collections.abc import Callable
from typing import TypedDict

from dbos import DBOS, DBOSConfig, DBOSPortableJSONSerializer, SetEnqueueOptions, SetWorkflowID

from epcache.config import logs
from epcache.config.settings import Settings
from epcache.domain.admission import Admission
from epcache.domain.errors import Outage
from epcache.domain.keys import PIPELINE_VERSION
from epcache.domain.scheduling import Need, Offers, Pool
from epcache.queue.attempt import run_task
from epcache.queue.job_queue import APPLICATION, APPLICATION_VERSION, LONE_POOL, WORKFLOW, Queue, new_workflow_id
from epcache.queue.supervisor import Supervisor
from epcache.queue.task_reports import FullDisk, PutOff, WorkerContext
from epcache.steps.catalog import LocalCatalog
from epcache.steps.launchers import start_default_launchers
from epcache.store.index import schema
from epcache.store.index.records import KNOWN_OPTIONS
from epcache.store.namespace import tasks
from epcache.store.namespace.cache import Cache
from epcache.store.namespace.tasks import TaskId
from epcache.store.store import Store
from epcache.store.workers import Fleet
from epcache_base.digests import digest_of
from epcache_base.problems import Problem
from epcache_client.protocol.spec import DEFAULT_TOOLCHAIN

_POLL_SECONDS = 0.25
_LONE_POLL_SECONDS = 10
"""Nobody else writes to a lone server's queue, and the server wakes it for each task."""
_SUPERVISE_SECONDS = 1
_PRUNE_SECONDS = 10
_MAX_DELAY_SECONDS = 5
_SLOT_RELEASE_SECONDS = 0.03

logger = logging.getLogger("epcache")


class _NextAttempt(TypedDict):
    workflow: str
    pool: str
    turn: int
    lock: str | None


class Worker:
    """DBOS is a singleton, so a process has one of these."""

    def __init__(self, settings: Settings, store: Store, queue: Queue, catalog: LocalCatalog) -> None:
        self._settings = settings
        self._store = store
        self._fleet = Fleet(store)
        self._queue = queue
        self._offers = _offers(catalog)
        announcement = [self._offers, settings.jobs, settings.worker_memory, PIPELINE_VERSION, KNOWN_OPTIONS]
        self._pool = digest_of(announcement)[:24] if store.database.is_shared else LONE_POOL
        self._context = WorkerContext(
            id=(worker_id := secrets.token_hex(8)),
            store=store,
            catalog=catalog,
            cache_of=lambda namespace: Cache(settings, store, namespace),
            admission=Admission(settings.worker_memory),
            full_disk=FullDisk(store, worker_id),
            draining=threading.Event(),
            stopped=threading.Event(),
        )
        self._supervisor = Supervisor(store, self._fleet, queue, self._context.cache_of)
        limits = {"jobs": settings.jobs, "memory": settings.worker_memory, "draining": False}
        self._row = {"id": self._context.id, "pool": self._pool, "host": socket.gethostname(), **limits}
        self._running: list[str] = []
        self._has_news = threading.Event()
        self.on_task_end: Callable[[], None] = lambda: None
        self._register_workflow()

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    def start(self) -> None:
        """Join the fleet and take tasks. Raises `Outage` if the object store cannot be reached."""
        self._store.blobs.ping()
        start_default_launchers(self._settings)
        DBOS(config=self._config())
        DBOS.listen_queues([self._pool])
        # DBOS guards its migrations with a lock of the session's, which excludes nobody behind a pooler.
        with self._store.locks.hold("queue-migration"):
            DBOS.launch()
        if self._pool == LONE_POOL:
            self._fleet.remove_all()
        self._announce()
        self._supervisor.recover(self._context.id, self._running)
        self._queue.on_change = self._wake
        threading.Thread(target=self._supervise, daemon=True).start()
        logger.info("The worker takes jobs", extra={"worker": self._context.id, "pool": self._pool})

    def drain(self) -> None:
        """Start no more tasks."""
        self._context.draining.set()
        self._row["draining"] = True

    def close(self) -> None:
        """Stop the running tasks, hand them back to the queue, and leave the fleet. It can block in an outage."""
        self.drain()
        self._context.stopped.set()
        while self._running:
            time.sleep(0.01)
        time.sleep(_SLOT_RELEASE_SECONDS)
        DBOS.destroy()
        with contextlib.suppress(Outage, OSError):
            self._fleet.leave(self._context.id)

    def _register_workflow(self) -> None:
        @DBOS.workflow(name=WORKFLOW)
        def build(job_id: str, position: int, number: int, awaited_lock: str | None) -> None:
            task, workflow = TaskId(job_id, position), str(DBOS.workflow_id)
            self._running.append(workflow)
            try:
                logs.set_context(job_id=job_id)
                if again := DBOS.run_step({"name": "compile"}, self._attempt, task, awaited_lock):
                    # A workflow that waited would keep its slot, so this one ends, and a child takes its turn.
                    delay = min(1 + number / 4, _MAX_DELAY_SECONDS) if again["lock"] or number else None
                    options = SetEnqueueOptions(priority=again["turn"], delay_seconds=delay)
                    with SetWorkflowID(again["workflow"]), options:
                        DBOS.enqueue_workflow(again["pool"], build, job_id, position, number + 1, again["lock"])
            finally:
                self._running.remove(workflow)
                self.on_task_end()
                self._has_news.set()

    def _attempt(self, task: TaskId, awaited_lock: str | None) -> _NextAttempt | None:
        """Run a task. Returns where it is to be tried again; None if it has ended."""
        try:
            run_task(self._context, task, awaited_lock)
        except PutOff as reason:
            lock = reason.lock
            try:
                return self._context.retry(lambda: self._hand_back(task, lock))
            except PutOff:
                return {"workflow": new_workflow_id(task), "pool": self._pool, "turn": 1, "lock": lock}
        return None

    def _hand_back(self, task: TaskId, lock: str | None) -> _NextAttempt | None:
        database, pools = self._store.database, self._fleet.pools()
        with database.write() as connection:
            if (row := tasks.get(connection, task)) is None:
                return None
            # Another pool may do better, as when this worker cannot reach the object store.
            other = None if lock else self._queue.choose_pool(Need.model_validate_json(row.need), pools, {})
            pool = other or self._pool
            is_own = (schema.tasks.c.worker == self._context.id) | schema.tasks.c.worker.is_(None)
            phase = tasks.WAIT if lock and lock != tasks.AGENT else lock
            tasks.change(connection, task, database.now(), is_own, worker=None, phase=phase, pool=pool)
        return {"workflow": new_workflow_id(task), "pool": pool, "turn": row.turn, "lock": lock}

    def _wake(self) -> None:
        if not self._context.draining.is_set():
            DBOS.wake_queue(self._pool)

    def _announce(self) -> None:
        self._fleet.join(self._row, self._offers)
        pause = _LONE_POLL_SECONDS if self._pool == LONE_POOL else _POLL_SECONDS
        limits = {"worker_concurrency": self._settings.jobs, "polling_interval_sec": pause}
        DBOS.register_queue(self._pool, on_conflict="always_update", **limits)  # type: ignore[arg-type]

    def _supervise(self) -> None:
        prune_at, had_news = 0.0, False
        while not self._context.draining.is_set():
            try:
                if time.monotonic() >= prune_at:
                    pools = self._look_after_tasks()
                    prune_at = time.monotonic() + _PRUNE_SECONDS
                    self._prune(pools)
                elif self._supervisor.has_jobs():
                    self._look_after_tasks()
            except (Outage, OSError):
                pass  # the store has logged it
            except Exception:
                if not self._context.draining.is_set():
                    logger.exception("The queue cannot be supervised")
            # The look after a task's end may come too early for its slot, so another follows soon.
            if had_news := self._has_news.wait(_POLL_SECONDS if had_news else _SUPERVISE_SECONDS):
                self._has_news.clear()
                time.sleep(_SLOT_RELEASE_SECONDS)  # DBOS frees the slot once it has recorded the workflow's end

    def _look_after_tasks(self) -> list[Pool]:
        """Give every task a live worker's queue, and return the pools."""
        self._supervisor.recover(self._context.id, self._running)
        pools = self._fleet.pools(count_lapsed=True)
        self._supervisor.adopt(pools)
        self._supervisor.dispatch(pools)
        self._wake()
        return pools

    def _prune(self, pools: list[Pool]) -> None:
        self._supervisor.prune(pools)
        with self._store.database.reaching():
            # Another worker may have pruned this pool while it had no live worker.
            if all(pool.name != self._pool for pool in pools) or not DBOS.retrieve_queue(self._pool):
                self._announce()

    def _config(self) -> DBOSConfig:
        return {
            "name": APPLICATION,
            "system_database_url": self._store.database.engine.url.render_as_string(hide_password=False),
            "system_database_engine": self._store.database.queue_engine,
            "sys_db_pool_size": 4,
            "use_listen_notify": False,
            # Nothing waits for a notification, so this costs no query. A stop waits for the next poll.
            "notification_listener_polling_interval_sec": 0.1,
            "application_version": APPLICATION_VERSION,
            "executor_id": self._context.id,
            "serializer": DBOSPortableJSONSerializer(),
            "log_level": "WARNING",
        }


def _offers(catalog: LocalCatalog) -> Offers:
    offers = {DEFAULT_TOOLCHAIN: catalog.offer(DEFAULT_TOOLCHAIN)}
    for name in catalog.toolchains()[1:]:
        try:
            offers[name] = catalog.offer(name)
        except Problem as problem:
            logger.warning(problem.detail)
    return offers
