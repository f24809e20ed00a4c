"""Histograms of compiles, kept in the index so that one scrape of any API process covers every worker."""

import math
from collections.abc import Mapping

from sqlalchemy import insert

from epcache.store.index.database import Database
from epcache.store.index.schema import measurements

COMPILE_SECONDS, COMPILE_PEAK_BYTES = "compile_seconds", "compile_peak_heap_bytes"
POWERS = {COMPILE_SECONDS: range(-1, 14), COMPILE_PEAK_BYTES: range(25, 39)}
"""The buckets' bounds, as powers of two."""


def record(database: Database, target: str, values: Mapping[str, float]) -> None:
    """Add each value to the target's histogram of that name."""
    with database.write() as connection:
        for name, value in values.items():
            power = math.ceil(math.log2(max(value, 2.0 ** POWERS[name][0])))
            bucket = {"name": name, "target": target, "power": power}
            added = {"count": measurements.c["count"] + 1, "total": measurements.c.total + value}
            if not connection.execute(measurements.update().filter_by(**bucket).values(added)).rowcount:
                connection.execute(insert(measurements), {**bucket, "count": 1, "total": value})
