"""Have a server's misses built by its workers, and a job that has failed run again."""

import contextlib
import functools
import logging
from collections.abc import Mapping
from pathlib import Path

from typing_extensions import override

from epcache.app.bundles import Bundler
from epcache.app.service import Service
from epcache.app.submission import Submitter
from epcache.domain.bundle_layout import BundlePlan
from epcache.domain.candidates import REMEMBER_REJECTION_SECONDS
from epcache.domain.results import Miss
from epcache.domain.scheduling import FleetCatalog, require_worker
from epcache.domain.targets import Targets
from epcache.queue.job_queue import Queue
from epcache.store.index.deliveries import Deliveries
from epcache.store.index.records import JobRecord, identity_of
from epcache.store.namespace.cache import Cache
from epcache.store.namespace.jobs import FILES_GONE
from epcache_base.problems import Problem
from epcache_client.protocol.builds import AcceptedJob, CompileResult
from epcache_client.protocol.bundles import FolderSource
from epcache_client.protocol.listings import Delivery
from epcache_client.protocol.spec import OpenModel

logger = logging.getLogger("epcache")


class QueuedSubmitter(Submitter):
    """Once it is recorded, a job no longer depends on whoever asked."""

    def __init__(self, service: Service, queue: Queue) -> None:
        super().__init__(service)
        self._fleet = service.fleet if service.store.database.is_shared else None
        self._queue = queue

    @override
    def targets_of(self, cache: Cache) -> Targets:
        if not self._fleet:
            return super().targets_of(cache)
        return cache.targets(FleetCatalog(functools.cache(self._fleet.pools)), cache.settings.aliases)

    @override
    def _build(self, cache: Cache, miss: Miss, received: Mapping[str, Path], title: str | None) -> AcceptedJob:
        record = JobRecord.of(miss)
        cache.require_agents(miss)
        if self._fleet:
            pools = self._fleet.pools()
            for group in miss.groups:
                require_worker(record.need(list(group)), pools)
        with cache.sources_of(record.request(), received):
            job = self._queue.submit(cache, miss, title)
        logger.info("Job accepted", extra={"job_id": job.id, "cache": job.cache})
        return job

    @override
    def _recent_rejection(self, cache: Cache, miss: Miss) -> Problem | None:
        failure = cache.jobs.last_failure(identity_of(miss), REMEMBER_REJECTION_SECONDS)
        return failure if failure and failure.is_rejection else None


class Retried(OpenModel):
    """One of `job`, `results` and `delivery` is set."""

    job: AcceptedJob | None = None
    results: list[CompileResult] = []
    """If all have been compiled meanwhile."""
    bundles: list[str] = []
    """The keys of the bundles that are made of the job's results."""
    delivery: Delivery | None = None
    """For a hook's job, the delivery, which starts a job of its own and then tells the registry."""


def retry(submitter: Submitter, cache: Cache, job_id: str) -> Retried:
    """Submit a job's builds again under its title. Raises `invalid_request` unless it failed or was cancelled."""
    job, deliveries = cache.jobs.get(job_id), Deliveries(cache.store.database)
    if not job.problem:
        raise Problem(
            "invalid_request", f"Only a job that failed or was cancelled can be retried. This one is {job.status}."
        )
    if restarted := deliveries.retry_for_job(cache.namespace, job.id):
        return Retried(delivery=restarted[0])
    folders = [stored for key in job.bundles if (stored := cache.bundles.get(key))]
    try:
        with contextlib.ExitStack() as held:
            for stored in folders:
                held.enter_context(cache.sources_of(FolderSource(folder=stored.layout.folder), {}))
            found = submitter.submit(cache, job.order, {}, title=job.title)
            for stored in folders:
                plan = BundlePlan(stored.key, job.order.builds[0].target, stored.layout, job.order)
                if isinstance(found, AcceptedJob):
                    Bundler(cache).wait_for(plan, found, job.title)
                else:
                    Bundler(cache).assemble(plan, dict(enumerate(found)), job.title)
    except Problem as problem:
        if problem.code == "missing_uploads":
            problem.detail = FILES_GONE
        raise
    submitter.count(cache, found)
    keys = [stored.key for stored in folders]
    if isinstance(found, AcceptedJob):
        return Retried(job=found.model_copy(update={"bundles": keys}), bundles=keys)
    return Retried(results=found, bundles=keys)
