"""One job on one worker, from its ticket to its end."""

import contextlib
import functools
import itertools
import logging
from typing import NamedTuple

from epcache.domain.errors import Outage, Problem, as_problem
from epcache.domain.routing import need_of
from epcache.store.cache import Cache
from epcache.store.database import IndexFullError
from epcache.store.job_records import Outcomes
from epcache.worker.admission import expected_heap
from epcache.worker.context import JobProgress, StopError, WorkerContext
from epcache.worker.pipeline import Pipeline, all_or_raise
from epcache_client.wire import CompileResult, Job

MAX_ATTEMPTS = 3

logger = logging.getLogger("epcache")


class _Unfinished(NamedTuple):
    done: Outcomes
    need: str | None = None
    """What the other builds need, if this worker lacks it."""


class Execution:
    def __init__(self, worker: WorkerContext, cache: Cache, job_id: str) -> None:
        self._worker = worker
        self._cache = cache
        self._records = cache.jobs
        self._id = job_id

    def run(self) -> None:
        """If the worker stops before it can write, the job is taken from it when it leaves."""
        retry, tries = self._worker.retry, itertools.count()
        with contextlib.suppress(StopError):
            job = retry(lambda: self._records.get(self._id))
            size = retry(lambda: expected_heap(job.order, self._cache.contents))
            with self._worker.admission.admit(size, self._is_wanted) as admitted:
                if not (admitted and self._is_wanted() and self._reaches_the_store()):
                    retry(lambda: self._records.decline(self._id))
                elif attempt := retry(lambda: self._records.start(self._id, self._worker.id, again=next(tries) > 0)):
                    logger.info("Job started", extra={"attempt": attempt})
                    retry(functools.partial(self._record, self._attempt(job, attempt)))

    def _reaches_the_store(self) -> bool:
        """A worker with a stale key must leave the jobs to the others."""
        try:
            self._cache.store.blobs.ping()
        except Outage:
            self._worker.pause()
            return False
        return True

    def _is_wanted(self) -> bool:
        return (
            not self._worker.draining.is_set()
            and self._worker.retry(lambda: self._records.state(self._id))[0] == "queued"
        )

    def _attempt(self, job: Job, attempt: int) -> list[CompileResult] | Problem | _Unfinished:
        outcomes: Outcomes = {}
        try:
            if attempt > MAX_ATTEMPTS:
                raise Problem("compiler_crashed", f"{MAX_ATTEMPTS} workers died while they ran this job.")
            outcomes |= self._worker.retry(lambda: self._records.outcomes(self._id))
            progress = self._worker.retry(lambda: JobProgress(self._records, self._id, self._worker))
            pipeline = Pipeline(self._cache, self._worker.catalog, progress, job.created_at, job.title)
            try:
                pipeline.run(job.order, outcomes, self._worker.can_build)
            finally:
                with contextlib.suppress(Outage, OSError):
                    progress.save()
            if left := [build for position, build in enumerate(job.order.builds) if position not in outcomes]:
                return _Unfinished(outcomes, need_of(left[0]))
            return all_or_raise(job.order, outcomes)
        except StopError:
            return _Unfinished(outcomes)
        except (Outage, IndexFullError):
            self._worker.pause()
            return _Unfinished(outcomes)
        except Exception as error:
            problem = as_problem(error)
            if problem.code == "internal_error":
                logger.exception("Job failed")
            return problem

    def _record(self, outcome: list[CompileResult] | Problem | _Unfinished) -> None:
        if isinstance(outcome, _Unfinished):
            self._records.hand_back(self._id, self._worker.id, outcome.done, outcome.need)
        else:
            self._records.finish(self._id, outcome, self._worker.id)
            logger.info("Job ended", extra={"outcome": outcome.code if isinstance(outcome, Problem) else "succeeded"})
