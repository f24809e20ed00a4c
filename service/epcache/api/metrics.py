"""Prometheus metrics. The counters are this process's; the rest is read from the index, and is the whole fleet's."""

import contextlib
import itertools
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, generate_latest
from prometheus_client.core import GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from sqlalchemy import Connection, func, select

from epcache.app.service import Service
from epcache.domain.errors import Outage
from epcache.store.agents import live
from epcache.store.eviction import stored_bytes
from epcache.store.measurements import POWERS
from epcache.store.schema import agents, artifacts, deliveries, jobs, measurements, workers


class Metrics(Collector):
    def __init__(self, service: Service) -> None:
        self._database = service.store.database
        self._settings = service.settings
        self._registry = CollectorRegistry()
        own = {"namespace": "epcache", "registry": self._registry}
        lookups = Counter("lookups", "Compile requests, by what the cache had.", ["result"], **own)  # type: ignore[arg-type]
        self.served = Counter("served_bytes", "Bytes of artifacts sent, redirects aside.", **own)  # type: ignore[arg-type]
        self.lookups = {result: lookups.labels(result) for result in ("hit", "miss", "joined")}
        self._registry.register(self)

    def render(self) -> bytes:
        """Return all metrics in Prometheus's text format."""
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """Yield the fleet's metrics from the index; none of them in an outage."""
        with contextlib.suppress(Outage), self._database.read() as connection:
            count, hour_ago = select(func.count()), self._database.now() - 3600
            failed = {
                f"{table.name}_failed_last_hour": count.select_from(table).where(
                    table.c.status == "failed", table.c.finished_at > hour_ago
                )
                for table in (jobs, deliveries)
            }
            live_agents = count.select_from(agents).where(live(self._database.now(), self._settings))
            gauges = {
                "queued_jobs": count.select_from(jobs).filter_by(status="queued"),
                "running_jobs": count.select_from(jobs).filter_by(status="running"),
                "artifacts": count.select_from(artifacts),
                "workers": count.select_from(workers).where(workers.c.expires_at > self._database.now()),
                "agents": live_agents,
                "busy_agents": live_agents.where(agents.c.busy_until > self._database.now()),
            }
            values = {name: connection.scalar(query) for name, query in (gauges | failed).items()}
            for name, value in {**values, "stored_bytes": stored_bytes(connection)}.items():
                yield GaugeMetricFamily(f"epcache_{name}", f"The number of {name.replace('_', ' ')}.", value)
            yield from (_histogram(connection, name) for name in POWERS)


def _histogram(connection: Connection, name: str) -> Metric:
    family = HistogramMetricFamily(f"epcache_{name}", "Of each published compile.", labels=["target"])
    rows = connection.execute(select(measurements).filter_by(name=name).order_by(measurements.c.target)).mappings()
    for target, group in itertools.groupby(rows, lambda row: row["target"]):
        own = list(group)
        buckets = [(str(2.0**n), sum(row["count"] for row in own if row["power"] <= n)) for n in POWERS[name]]
        buckets.append(("+Inf", sum(row["count"] for row in own)))
        family.add_metric([target], buckets, sum(row["total"] for row in own))
    return family
