"""Run recorded jobs on DBOS, which keeps them through a restart."""

import logging
import threading
import time
from collections.abc import Callable

from dbos import DBOS, DBOSPortableJSONSerializer, SetWorkflowID
from sqlalchemy import URL

from epcache.jobs.pipeline import Pipeline
from epcache.jobs.progress import Progress
from epcache.problems import Problem, as_problem
from epcache.settings import Settings
from epcache.store.job_records import JobRecords, active_jobs, forget_old_jobs
from epcache.store.store import Store
from epcache.targets import Targets
from epcache.wire import Answer

MAX_ATTEMPTS = 3
_QUEUE = "compile"
_REPORT_SECONDS = 0.25
_SWEEP_SECONDS = 600

logger = logging.getLogger("epcache")


class _Interrupted(BaseException):
    """Not an Exception, so that DBOS leaves the workflow pending and runs it at the next start."""


class _JobProgress(Progress):
    def __init__(self, records: JobRecords, job_id: str, stop: threading.Event) -> None:
        super().__init__(records.log(job_id))
        self._records = records
        self._job_id = job_id
        self._stop = stop
        self._saved = (self.phase, self.log)
        self._due = 0.0

    def enter(self, phase: str) -> None:
        super().enter(phase)
        self._due = 0.0
        self.check()

    def check(self) -> None:
        if self._stop.is_set():
            raise _Interrupted
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _REPORT_SECONDS
            self.save()
            if self._records.state(self._job_id)[0] != "running":
                raise Problem("cancelled", "The job was cancelled.")

    def save(self) -> None:
        if self._saved != (self.phase, self.log):
            self._saved = (self.phase, self.log)
            self._records.report(self._job_id, self.phase, self.log)


class Runner:
    """DBOS is a singleton, so a process has one of these."""

    def __init__(self, settings: Settings, store: Store, targets: Targets) -> None:
        self.draining = threading.Event()
        self.stopped = threading.Event()
        self._settings = settings
        self._store = store
        self._targets = targets
        self._running: set[str] = set()
        self._sweeper = threading.Thread(target=self._sweep, daemon=True)
        self._workflow = DBOS.workflow(name="job", max_recovery_attempts=None)(self._job_function())

    def start(self) -> None:
        database = URL.create("sqlite", database=str(self._settings.data_dir / "queue.sqlite"))
        DBOS(
            config={
                "name": "epcache",
                "system_database_url": database.render_as_string(),
                # Fixed, or an upgrade would strand the queued jobs.
                "application_version": "1",
                "executor_id": "local",
                "serializer": DBOSPortableJSONSerializer(),
                "log_level": "WARNING",
            }
        )
        DBOS.launch()
        DBOS.register_queue(_QUEUE, worker_concurrency=self._settings.jobs)
        # The process may have died between recording a job and queueing it.
        for namespace, job_id in active_jobs(self._store):
            self.enqueue(namespace, job_id)
        self._sweeper.start()

    def enqueue(self, namespace: str, job_id: str) -> None:
        """Doing it twice for one job changes nothing."""
        with SetWorkflowID(job_id):
            DBOS.enqueue_workflow(_QUEUE, self._workflow, namespace, job_id)
        DBOS.wake_queue(_QUEUE)

    def drain(self) -> None:
        """Start no more jobs, give the running ones `shutdown_timeout`, and keep the rest for the next start."""
        self.draining.set()
        deadline = time.monotonic() + self._settings.shutdown_timeout
        while self._running and time.monotonic() < deadline and not self.stopped.wait(0.05):
            pass
        self.stopped.set()

    def close(self) -> None:
        self.stopped.set()
        while self._running:
            time.sleep(0.01)
        DBOS.destroy()

    def _job_function(self) -> Callable[[str, str], None]:
        def job(namespace: str, job_id: str) -> None:
            self._running.add(job_id)
            try:
                if self.draining.is_set():
                    raise _Interrupted
                self._run(namespace, job_id)
            finally:
                self._running.discard(job_id)

        return job

    def _run(self, namespace: str, job_id: str) -> None:
        records = JobRecords(self._store, namespace)
        outcome: list[Answer] | Problem
        try:
            attempt = records.start(job_id)
            if attempt is None:
                return
            if attempt > MAX_ATTEMPTS:
                raise Problem("compiler_crashed", f"The server died {MAX_ATTEMPTS} times while it ran this job.")
            job, progress = records.get(job_id), _JobProgress(records, job_id, self.stopped)
            try:
                pipeline = Pipeline(self._settings, self._store, self._targets, namespace)
                outcome = pipeline.run(job.order, progress, job.created_at)
            finally:
                progress.save()
        except _Interrupted:
            records.requeue(job_id)
            raise
        except Exception as error:
            outcome = as_problem(error)
            if outcome.code == "internal_error":
                logger.exception("Job %s failed", job_id)
        self._finish(records, job_id, outcome)

    def _finish(self, records: JobRecords, job_id: str, outcome: list[Answer] | Problem) -> None:
        """Identical requests join this job until it ends, so its end must be recorded, even after a full disk."""
        while True:
            try:
                records.finish(job_id, outcome)
                return
            except Exception:
                logger.exception("The end of job %s cannot be recorded yet", job_id)
            if self.stopped.wait(1):
                raise _Interrupted

    def _sweep(self) -> None:
        while not self.stopped.wait(_SWEEP_SECONDS):
            try:
                self._store.sweep()
                DBOS.delete_workflows(forget_old_jobs(self._store))
            except Exception:
                logger.exception("The sweep failed")
