"""Answer an order from the cache, or record a job for it."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path

from epcache.app.service import Service
from epcache.domain.keys import digest_of
from epcache.domain.routing import need_of, require_workers
from epcache.domain.targets import Targets
from epcache.store.cache import Cache
from epcache.store.fleet import FleetCatalog
from epcache_client.wire import AcceptedJob, BatchRequest, CompileResult

logger = logging.getLogger("epcache")


def identity_of(order: BatchRequest) -> str:
    """Of an order that was looked up."""
    return digest_of(order.model_dump(mode="json"))


class Submitter:
    def __init__(self, service: Service, wake: Callable[[], None]) -> None:
        self._service = service
        self._wake = wake
        self._in_fleet = service.store.database.is_shared
        catalog = FleetCatalog(service.fleet) if self._in_fleet else service.local_catalog
        self.targets = Targets(catalog, service.settings.aliases)

    def submit(
        self,
        cache: Cache,
        order: BatchRequest,
        received: Mapping[str, Path],
        on_miss: Callable[[], None] = lambda: None,
        title: str | None = None,
    ) -> list[CompileResult] | AcceptedJob:
        """`on_miss` may raise to forbid a job. Once recorded, a job no longer depends on whoever asked."""
        found = cache.look_up(order, self.targets)
        if not isinstance(found, BatchRequest):
            return found
        on_miss()
        return self.start(cache, found, received, title)

    def start(self, cache: Cache, missed: BatchRequest, received: Mapping[str, Path], title: str | None) -> AcceptedJob:
        if self._in_fleet:
            require_workers(missed.builds, self._service.fleet)
        with cache.sources_of(missed, received):
            limit = cache.settings.max_queued_jobs
            job = cache.jobs.accept(missed, identity_of(missed), need_of(missed.builds[0]), limit, title)
        logger.info("Job accepted", extra={"job_id": job.id, "cache": job.cache})
        self._wake()
        return job
