"""Answer a request from the cache, or submit a job for it."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from epcache.app.bundles import Bundler
from epcache.app.service import Service
from epcache.domain import keys
from epcache.domain.bundle_results import failures_in, require_usable
from epcache.domain.candidates import REMEMBER_REJECTION_SECONDS, candidates_for, without_new_budget
from epcache.domain.results import Hit, Miss
from epcache.domain.scheduling import FleetCatalog, require_worker
from epcache.domain.targets import Targets
from epcache.queue.job_queue import Queue, identity_of
from epcache.store.index.records import JobRecord
from epcache.store.index.usage import Amounts, amounts_of
from epcache.store.namespace.cache import Cache
from epcache_base.problems import Problem
from epcache_client.protocol.builds import AcceptedJob, BatchRequest, Build, CompileResult
from epcache_client.protocol.bundles import BundleRequest, BundleResult, PendingBundle
from epcache_client.protocol.models import PendingResolve, Resolved, ResolveRequest

logger = logging.getLogger("epcache")


class Submitter:
    """`on_miss` may raise to forbid a job. Once it is recorded, a job no longer depends on whoever asked."""

    def __init__(self, service: Service, queue: Queue) -> None:
        self._fleet = service.fleet if service.store.database.is_shared else None
        self._queue = queue
        self._usage = service.usage
        self._local_catalog = service.local_catalog

    def targets_of(self, cache: Cache) -> Targets:
        """Return the targets that one request in this namespace can name."""
        catalog = FleetCatalog(functools.cache(self._fleet.pools)) if self._fleet else self._local_catalog
        return cache.targets(catalog, cache.settings.aliases)

    def count(self, cache: Cache, outcome: Sequence[CompileResult] | BundleResult | AcceptedJob) -> None:
        """Count the builds of a request that was answered, unless it started a job, which counts its own."""
        if not isinstance(outcome, AcceptedJob):
            self._usage.add(cache.namespace, amounts_of_hit(outcome))
        elif outcome.cache == "joined":
            hits = cache.jobs.hits_so_far(outcome.id)
            self._usage.add(cache.namespace, {**amounts_of(hits), "joined": len(outcome.order.builds) - len(hits)})

    def submit(
        self,
        cache: Cache,
        request: BatchRequest,
        received: Mapping[str, Path],
        on_miss: Callable[[], None] = lambda: None,
        title: str | None = None,
    ) -> list[CompileResult] | AcceptedJob:
        """Return the results if all are cached, or else the job. `received` are files that came along, by digest."""
        found = cache.look_up(request, self.targets_of(cache))
        if isinstance(found, Hit):
            return found.results
        on_miss()
        return self._start(cache, found, received, title)

    def submit_bundle(
        self,
        cache: Cache,
        request: BundleRequest,
        received: Mapping[str, Path],
        on_miss: Callable[[], None] = lambda: None,
        title: str | None = None,
        *,
        remember_rejection: bool = False,
    ) -> BundleResult | PendingBundle:
        """Return a folder's bundle if all its models are cached, or else the job that compiles the others.

        A bundle makes its files readable, so `on_miss` is also called for a new one whose models are cached.
        """
        bundler, targets = Bundler(cache), self.targets_of(cache)
        if cached := bundler.look_up(request, targets):
            return cached
        on_miss()
        with bundler.planning(request, received, targets) as plan:
            found = cache.look_up(plan.batch, targets)
            if isinstance(found, Hit):
                return bundler.assemble(plan, dict(enumerate(found.results)), title)
            if remember_rejection and (rejection := _recent_rejection(cache, found)):
                require_usable(failures_in(rejection, plan.layout), plan.layout)
            return bundler.wait_for(plan, self._start(cache, found, {}, title), title)

    def resolve(
        self, cache: Cache, request: ResolveRequest, on_miss: Callable[[], None]
    ) -> Resolved | PendingResolve | BundleResult | PendingBundle:
        """Return the best artifact or bundle that a machine can load, or the job that builds it.

        For a while after a job has rejected the model, the same request goes on to the next best target.
        """
        targets = self.targets_of(cache)
        candidates = candidates_for(request, cache.models.for_building(request.model), targets)

        def attempt(build: Build | BundleRequest) -> Resolved | PendingResolve | BundleResult | PendingBundle:
            earlier = None if request.memory_budget else without_new_budget(build, targets)
            if isinstance(build, BundleRequest):
                cached = Bundler(cache).look_up(earlier, targets) if isinstance(earlier, BundleRequest) else None
                bundle = cached or self.submit_bundle(
                    cache, build, {}, on_miss, candidates.version, remember_rejection=True
                )
                bundle.version = candidates.version
                return bundle
            found = cache.look_up(BatchRequest(builds=[build]), targets)
            if isinstance(found, Miss) and isinstance(earlier, Build):
                uncut = cache.look_up(BatchRequest(builds=[earlier]), targets)
                found = uncut if isinstance(uncut, Hit) else found
            if isinstance(found, Hit):
                if candidates.version:
                    cache.artifacts.link_hit(keys.source_digest(build.model, build.files), found.results[0].key)
                return Resolved(**dict(found.results[0]), version=candidates.version)
            if rejection := _recent_rejection(cache, found):
                raise rejection
            on_miss()
            return PendingResolve(**dict(self._start(cache, found, {}, candidates.version)), version=candidates.version)

        return candidates.first(attempt)

    def _start(self, cache: Cache, miss: Miss, received: Mapping[str, Path], title: str | None) -> AcceptedJob:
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


def amounts_of_hit(hit: Sequence[CompileResult] | BundleResult) -> Amounts:
    """Return what an answer from the cache adds to the figures."""
    return amounts_of(hit.models.values() if isinstance(hit, BundleResult) else hit)


def _recent_rejection(cache: Cache, miss: Miss) -> Problem | None:
    failure = cache.jobs.last_failure(identity_of(miss), REMEMBER_REJECTION_SECONDS)
    return failure if failure and failure.is_rejection else None
