"""What the cache has done for each namespace. Each build counts once, by its outcome.

A serving process counts what it answers itself, in memory, so that no hit waits. A job's builds are counted in the
index as they end, by whichever process ends them. So are the histograms of compiles, which any server then reports.
"""

import math
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import get_args

from sqlalchemy import Connection, delete, insert, select

from epcache.store.index.database import Database
from epcache.store.index.schema import measurements, tallies
from epcache_base.problems import Problem
from epcache_client.protocol.builds import CacheState, CompileResult

SAVED_SECONDS = "saved_seconds"
_UNCLAIMED = {f"unclaimed_{state}": state for state in get_args(CacheState)}
"""The builds of jobs that are not yet in any process's metrics."""

Amounts = Mapping[str, float]
COMPILE_SECONDS, COMPILE_PEAK_BYTES = "compile_seconds", "compile_peak_heap_bytes"
POWERS = {COMPILE_SECONDS: range(-1, 14), COMPILE_PEAK_BYTES: range(25, 39)}
"""The buckets' bounds, as powers of two."""


def amounts_of(outcomes: Iterable[CompileResult | Problem]) -> Amounts:
    """Return the number of builds for each `CacheState`, and the compile time saved. One that failed is a miss."""
    amounts: dict[str, float] = defaultdict(float)
    for each in outcomes:
        amounts["miss" if isinstance(each, Problem) else each.cache] += 1
        if isinstance(each, CompileResult) and each.cache == "hit":
            amounts[SAVED_SECONDS] += each.report.startup.without_artifact_seconds
    return amounts


def count_in_job(connection: Connection, namespace: str, outcomes: Iterable[CompileResult | Problem]) -> None:
    """Count builds of a job, in the transaction that records their outcomes."""
    amounts = amounts_of(outcomes)
    unclaimed = {name: amounts[state] for name, state in _UNCLAIMED.items() if state in amounts}
    for name, amount in {**amounts, **unclaimed}.items():
        _add_to_tally(connection, namespace, name, amount)


def _add_to_tally(connection: Connection, namespace: str, name: str, amount: float) -> None:
    row = tallies.update().filter_by(namespace=namespace, name=name)
    if not connection.execute(row.values(total=tallies.c.total + amount)).rowcount:
        connection.execute(insert(tallies), {"namespace": namespace, "name": name, "total": amount})


class UsageCounters:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._unwritten: dict[tuple[str, str], float] = defaultdict(float)
        self._own: dict[tuple[str, str], float] = defaultdict(float)
        self._counting = threading.Lock()

    def add(self, namespace: str, amounts: Amounts) -> None:
        """Count builds that needed no job of their own."""
        with self._counting:
            for name, amount in amounts.items():
                self._unwritten[namespace, name] += amount
                self._own[namespace, name] += amount

    def write(self) -> None:
        """Add the counts to the database. If that fails, they are kept for the next call."""
        with self._counting:
            batch, self._unwritten = self._unwritten, defaultdict(float)
        if not batch:
            return
        try:
            with self._database.write() as connection:
                for (namespace, name), amount in batch.items():
                    _add_to_tally(connection, namespace, name, amount)
        except Exception:
            with self._counting:
                for each, amount in batch.items():
                    self._unwritten[each] += amount
            raise

    def totals(self, namespace: str) -> dict[str, float]:
        """Return the namespace's written totals: `hit`, `miss`, `joined` and `saved_seconds`."""
        with self._database.read() as connection:
            rows = connection.execute(select(tallies).filter_by(namespace=namespace))
            return defaultdict(float, {row.name: row.total for row in rows})

    def claim_jobs(self) -> None:
        """Make the builds of jobs this process's own, so that the sum over all processes has each of them once."""
        is_unclaimed = tallies.c.name.in_(_UNCLAIMED)
        with self._database.read() as connection:
            if connection.execute(select(tallies).where(is_unclaimed).limit(1)).first() is None:
                return
        with self._database.write() as connection:
            rows = connection.execute(delete(tallies).where(is_unclaimed).returning(tallies)).all()
        with self._counting:
            for row in rows:
                self._own[row.namespace, _UNCLAIMED[row.name]] += row.total

    def own(self, namespace: str | None) -> Counter[str]:
        """Return the builds that this process has counted or claimed, in one namespace or in all."""
        counts = Counter[str]()
        with self._counting:
            for (each, name), amount in self._own.items():
                if namespace in (None, each) and name != SAVED_SECONDS:
                    counts[name] += int(amount)
        return counts


def record_compile(database: Database, target: str, values: Mapping[str, float]) -> None:
    """Add each value to the target's histogram of that name."""
    with database.write() as connection:
        for name, value in values.items():
            power = math.ceil(math.log2(max(value, 2.0 ** POWERS[name][0])))
            bucket = {"name": name, "target": target, "power": power}
            added = {"count": measurements.c["count"] + 1, "total": measurements.c.total + value}
            if not connection.execute(measurements.update().filter_by(**bucket).values(added)).rowcount:
                connection.execute(insert(measurements), {**bucket, "count": 1, "total": value})
