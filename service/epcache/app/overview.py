"""How one namespace's cache is doing."""

import contextlib

from sqlalchemy import func, select

from epcache.app.service import Service
from epcache.store.index.schema import artifacts, blobs, jobs
from epcache.store.index.tokens import Scope
from epcache.store.index.usage import SAVED_SECONDS
from epcache.store.retention.eviction import stored_bytes
from epcache_client.protocol.spec import OpenModel


class Overview(OpenModel):
    namespace: str
    scope: Scope
    """The caller's."""
    hits: int
    misses: int
    joined: int
    """Builds, by their outcome. Other processes' last five seconds may be missing."""
    saved_seconds: float
    """The sum, over the hits, of the time that the provider took to compile."""
    artifacts: int
    stored_bytes: int
    max_store_size: int | None
    """For all namespaces together."""
    namespace_quota: int | None
    """For this one alone."""
    queued_jobs: int
    running_jobs: int


def overview(service: Service, namespace: str, scope: Scope) -> Overview:
    """Return the figures of a namespace, for a caller with `scope`."""
    with contextlib.suppress(OSError):  # a full disk is when people look
        service.usage.write()
    totals, count = service.usage.totals(namespace), select(func.count())
    with service.store.database.read() as connection:
        queued, running = (
            connection.execute(count.select_from(jobs).filter_by(namespace=namespace, status=status)).scalar_one()
            for status in ("queued", "running")
        )
        return Overview(
            namespace=namespace,
            scope=scope,
            hits=int(totals["hit"]),
            misses=int(totals["miss"]),
            joined=int(totals["joined"]),
            saved_seconds=totals[SAVED_SECONDS],
            artifacts=connection.execute(count.select_from(artifacts).filter_by(namespace=namespace)).scalar_one(),
            stored_bytes=stored_bytes(connection, blobs.c.namespace == namespace),
            max_store_size=service.settings.max_store_size,
            namespace_quota=service.settings.namespace_quotas.get(namespace),
            queued_jobs=queued,
            running_jobs=running,
        )
