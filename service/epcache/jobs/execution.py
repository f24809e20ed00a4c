"""One job on one worker, from its ticket to its end."""

import contextlib
import functools
import itertools
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from epcache.cache import Cache
from epcache.catalog import Catalog
from epcache.jobs.admission import Admission, expected_heap
from epcache.jobs.pipeline import Pipeline, all_or_raise
from epcache.jobs.progress import Progress
from epcache.jobs.routing import need_of
from epcache.problems import Outage, Problem, as_problem
from epcache.store.database import IndexFullError
from epcache.store.job_records import JobRecords, Outcomes
from epcache_client.wire import Answer, Build, Job

MAX_ATTEMPTS = 3
_REPORT_SECONDS = 0.25
_RETRY_SECONDS = 2
_KEEP_RESULT_SECONDS = 600
_Result = TypeVar("_Result")

logger = logging.getLogger("epcache")


class _StopError(Exception):
    """This worker gives the job up: it is stopping, it has waited long enough, or the job is no longer its own."""


@dataclass(frozen=True)
class Workplace:
    id: str
    catalog: Catalog
    can_build: Callable[[Build], bool]
    admission: Admission
    draining: threading.Event
    stopped: threading.Event

    def patiently(self, action: Callable[[], _Result]) -> _Result:
        """An accepted job is not lost to an outage, nor to an index that has no room for its end."""
        while True:
            try:
                return action()
            except (Outage, IndexFullError):
                if self.stopped.wait(_RETRY_SECONDS):
                    raise _StopError from None


class _JobProgress(Progress):
    def __init__(self, records: JobRecords, job_id: str, worker: Workplace) -> None:
        super().__init__(records.log(job_id))
        self._records = records
        self._job_id = job_id
        self._worker = worker
        self._saved = (self.phase, self.log)
        self._due = 0.0

    def enter(self, phase: str) -> None:
        super().enter(phase)
        self._due = 0.0
        self.check()

    def check(self) -> None:
        if self._worker.stopped.is_set():
            raise _StopError
        if time.monotonic() >= self._due:
            # A compile goes on while the index is out of reach.
            with contextlib.suppress(Outage, OSError):
                self.save()
                if not self._records.is_with(self._job_id, self._worker.id):
                    raise _StopError
            self._due = time.monotonic() + _REPORT_SECONDS

    def persist(self, action: Callable[[], object]) -> None:
        deadline = time.monotonic() + _KEEP_RESULT_SECONDS

        def once() -> None:
            self.check()
            if time.monotonic() > deadline:
                raise _StopError
            action()

        self._worker.patiently(once)

    def save(self) -> None:
        if self._saved != (self.phase, self.log):
            self._records.report(self._job_id, self._worker.id, self.phase, self.log)
            self._saved = (self.phase, self.log)


class Execution:
    def __init__(self, worker: Workplace, cache: Cache, job_id: str) -> None:
        self._worker = worker
        self._cache = cache
        self._records = cache.jobs
        self._id = job_id

    def run(self) -> None:
        """If the worker stops before it can write, the job is taken from it when it leaves."""
        patiently, tries = self._worker.patiently, itertools.count()
        with contextlib.suppress(_StopError):
            job = patiently(lambda: self._records.get(self._id))
            size = patiently(lambda: expected_heap(job.order, self._cache.contents))
            with self._worker.admission.admit(size, self._is_wanted) as admitted:
                if not (admitted and self._is_wanted() and self._reaches_the_store()):
                    patiently(lambda: self._records.decline(self._id))
                elif attempt := patiently(
                    lambda: self._records.start(self._id, self._worker.id, again=next(tries) > 0)
                ):
                    logger.info("Job started", extra={"attempt": attempt})
                    patiently(functools.partial(self._record, self._attempt(job, attempt)))

    def _reaches_the_store(self) -> bool:
        """A worker with a stale key must leave the jobs to the others."""
        try:
            self._cache.store.blobs.ping()
        except Outage:
            self._worker.stopped.wait(_RETRY_SECONDS)
            return False
        return True

    def _is_wanted(self) -> bool:
        return (
            not self._worker.draining.is_set()
            and self._worker.patiently(lambda: self._records.state(self._id))[0] == "queued"
        )

    def _attempt(self, job: Job, attempt: int) -> list[Answer] | Problem | tuple[Outcomes, str | None]:
        """The job's outcome, or what is done so far and what the rest needs."""
        outcomes: Outcomes = {}
        try:
            if attempt > MAX_ATTEMPTS:
                raise Problem("compiler_crashed", f"{MAX_ATTEMPTS} workers died while they ran this job.")
            outcomes |= self._worker.patiently(lambda: self._records.outcomes(self._id))
            progress = self._worker.patiently(lambda: _JobProgress(self._records, self._id, self._worker))
            pipeline = Pipeline(self._cache, self._worker.catalog, progress, job.created_at, job.title)
            try:
                pipeline.run(job.order, outcomes, self._worker.can_build)
            finally:
                with contextlib.suppress(Outage, OSError):
                    progress.save()
            if left := [build for position, build in enumerate(job.order.builds) if position not in outcomes]:
                return outcomes, need_of(left[0])
            return all_or_raise(job.order, outcomes)
        except _StopError:
            return outcomes, None
        except (Outage, IndexFullError):
            self._worker.stopped.wait(_RETRY_SECONDS)
            return outcomes, None
        except Exception as error:
            problem = as_problem(error)
            if problem.code == "internal_error":
                logger.exception("Job failed")
            return problem

    def _record(self, outcome: list[Answer] | Problem | tuple[Outcomes, str | None]) -> None:
        if isinstance(outcome, tuple):
            self._records.hand_back(self._id, self._worker.id, *outcome)
        else:
            self._records.finish(self._id, outcome, self._worker.id)
            logger.info("Job ended", extra={"outcome": outcome.code if isinstance(outcome, Problem) else "succeeded"})
