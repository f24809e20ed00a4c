"""What every process that uses the store has: the server, a worker, and the command."""

import contextlib
import logging

from epcache.app.bundles import Bundler
from epcache.config.settings import Settings
from epcache.domain.errors import Outage
from epcache.steps.catalog import LocalCatalog
from epcache.store.index import deliveries
from epcache.store.index.deliveries import Deliveries
from epcache.store.index.tokens import Tokens
from epcache.store.index.usage import UsageCounters
from epcache.store.namespace import agents, bundles, jobs, machines
from epcache.store.namespace.cache import Cache
from epcache.store.retention.eviction import evict
from epcache.store.store import Store
from epcache.store.workers import Fleet
from epcache_client.protocol.manifest import Actor

_JOB_SECONDS = 30 * 24 * 3600
_DOWNLOAD_GRACE_SECONDS = 60

logger = logging.getLogger("epcache")


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.store = Store(settings)
        self.fleet = Fleet(self.store)
        self.tokens = Tokens(self.store.database)
        self.deliveries = Deliveries(self.store.database)
        self.usage = UsageCounters(self.store.database)
        self.local_catalog = LocalCatalog(settings, self.store)
        with contextlib.suppress(Outage, OSError):
            self.store.sweep()

    def cache(self, namespace: str, actor: Actor | None = None) -> Cache:
        """Return the cache of one namespace, for `actor` to use."""
        return Cache(self.settings, self.store, namespace, actor)

    def tidy(self) -> None:
        """Put together the bundles that nobody has come back for, evict, and forget old jobs and the like."""
        with self.store.database.read() as connection:
            waiting = bundles.with_ended_job(connection)
        for namespace, key in waiting:
            Bundler(self.cache(namespace)).catch_up(key)
        now = self.store.database.now()
        for each in evict(self.store, self.settings, now - _DOWNLOAD_GRACE_SECONDS):
            logger.info("Evicted", extra=each.model_dump())
        with self.store.database.write() as connection:
            jobs.delete_older_than(connection, now - _JOB_SECONDS)
            bundles.delete_failed_before(connection, now - _JOB_SECONDS)
            deliveries.delete_older_than(connection, now - _JOB_SECONDS)
            agents.delete_older_than(connection, now - agents.KEEP_SECONDS)
            machines.expire(connection, now - self.settings.keep_reports_days * 86400, self.settings.max_reports)

    def close(self) -> None:
        """Write the figures that are still in memory, and close the store."""
        with contextlib.suppress(Outage, OSError):
            self.usage.write()
        self.store.close()
