"""Prometheus metrics. The counters are this process's; the rest is read from the index, and is the whole fleet's."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

from prometheus_client import Counter, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from sqlalchemy import ColumnElement, Connection, Select, Table, exists, func, or_, select, true

from epcache.app.service import Service
from epcache.domain.errors import Outage
from epcache.store.index.schema import (
    agents,
    artifacts,
    blobs,
    deliveries,
    jobs,
    measurements,
    model_aliases,
    tokens,
    workers,
)
from epcache.store.index.usage import POWERS
from epcache.store.namespace.agents import live
from epcache.store.namespace.machines import by_version
from epcache.store.retention.eviction import stored_bytes
from epcache_client.protocol.builds import CacheState


class Metrics:
    """The counters are kept by namespace, and are summed over what the caller may see."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self.started_at = time.time()
        self.served = Counter("served_bytes", "", ["namespace"], registry=None)

    def render(self, namespace: str | None) -> bytes:
        """Return a namespace's metrics, or for None the totals, in Prometheus's text format."""
        return generate_latest(_View(self, namespace))


@dataclass
class _View(Collector):
    metrics: Metrics
    namespace: str | None

    def collect(self) -> Iterator[Metric]:
        """Yield the counters, and what the index has unless it is out of reach."""
        with contextlib.suppress(Outage, OSError):
            self.metrics.service.usage.claim_jobs()
        yield from self._counters()
        with contextlib.suppress(Outage), self.metrics.service.store.database.read() as connection:
            for name, value in self._gauges(connection).items():
                yield GaugeMetricFamily(f"epcache_{name}", f"The number of {name.replace('_', ' ')}.", value)
            yield _machines(connection, self.namespace)
            if self.namespace and _has_neighbours(connection, self.namespace):
                info = GaugeMetricFamily("epcache_namespace_info", "The figures are this namespace's.", labels=["name"])
                info.add_metric([self.namespace], 1)
                yield info
            else:  # the histograms mix all namespaces' compiles
                yield from (_histogram(connection, name) for name in POWERS)

    def _counters(self) -> Iterator[Metric]:
        started_at = self.metrics.started_at
        lookups = CounterMetricFamily("epcache_lookups", "Builds that were asked for, by outcome.", labels=["result"])
        builds = self.metrics.service.usage.own(self.namespace)
        for result in get_args(CacheState):
            lookups.add_metric([result], builds[result], started_at)
        yield lookups
        served = self._sum(self.metrics.served)
        yield CounterMetricFamily(
            "epcache_served_bytes", "Bytes of artifacts sent, redirects aside.", served, created=started_at
        )

    def _sum(self, counter: Counter) -> float:
        wanted = {"namespace": self.namespace} if self.namespace else {}
        totals = (each for family in counter.collect() for each in family.samples if each.name.endswith("_total"))
        return sum(each.value for each in totals if wanted.items() <= each.labels.items())

    def _gauges(self, connection: Connection) -> dict[str, int]:
        now = self.metrics.service.store.database.now()
        live_agents = self._count(agents).where(live(now, self.metrics.service.settings))
        queries = {
            "queued_jobs": self._count(jobs).filter_by(status="queued"),
            "running_jobs": self._count(jobs).filter_by(status="running"),
            "artifacts": self._count(artifacts),
            "rollouts": self._count(model_aliases).where(model_aliases.c.candidate.is_not(None)),
            "workers": select(func.count()).select_from(workers).where(workers.c.expires_at > now),
            "agents": live_agents,
            "busy_agents": live_agents.where(agents.c.busy_until > now),
        }
        for table in (jobs, deliveries):
            failed = self._count(table).filter_by(status="failed")
            queries[f"{table.name}_failed_last_hour"] = failed.where(table.c.finished_at > now - 3600)
        counts = {name: connection.execute(query).scalar_one() for name, query in queries.items()}
        return counts | {"stored_bytes": stored_bytes(connection, self._visible(blobs))}

    def _count(self, table: Table) -> Select[int]:
        return select(func.count()).select_from(table).where(self._visible(table))

    def _visible(self, table: Table) -> ColumnElement[bool]:
        return table.c.namespace == self.namespace if self.namespace else true()


def _has_neighbours(connection: Connection, namespace: str) -> bool:
    others = (exists().where(table.c.namespace != namespace) for table in (tokens, jobs, artifacts))
    return bool(connection.scalar(select(or_(*others))))


def _machines(connection: Connection, namespace: str | None) -> Metric:
    family = GaugeMetricFamily("epcache_machines", "By their last report.", labels=["model", "version", "origin"])
    for name, version, origin, count in by_version(connection, namespace):
        family.add_metric([name, version or "", origin], int(count))
    return family


def _histogram(connection: Connection, name: str) -> Metric:
    family = HistogramMetricFamily(f"epcache_{name}", "Of each published compile.", labels=["target"])
    rows = connection.execute(select(measurements).filter_by(name=name).order_by(measurements.c.target)).mappings()
    for target, group in itertools.groupby(rows, lambda row: row["target"]):
        own = list(group)
        buckets = [(str(2.0**n), sum(row["count"] for row in own if row["power"] <= n)) for n in POWERS[name]]
        buckets.append(("+Inf", sum(row["count"] for row in own)))
        family.add_metric([target], buckets, sum(row["total"] for row in own))
    return family
