"""What would go wrong if a vendor's stock compiler were given a source as it is. Every refusal says so.

The findings are kept by key, in `disproofs.py`. This joins them to the sources that have led to each key.
"""

import contextlib
from collections.abc import Collection, Iterable

from sqlalchemy import delete, insert, select

from epcache.domain.errors import Outage
from epcache.domain.keys import digest_of
from epcache.store.index.database import Database
from epcache.store.index.disproof_record import parse_record
from epcache.store.index.schema import disproofs, key_sources
from epcache_base.problems import Problem

_FOR_EACH_PROVIDER = 3
_DIGESTS_IN_A_QUERY = 500


class Faults:
    def __init__(self, database: Database, namespace: str) -> None:
        self._database = database
        self._namespace = namespace

    def link(self, key: str, provider: str, digests: Iterable[str]) -> None:
        """Record that the model and the weight files with these digests lead to `key`. That outlives its artifact."""
        files = sorted(set(digests))
        row = {"namespace": self._namespace, "key": key, "source": digest_of(files)}
        with self._database.write() as connection:
            connection.execute(delete(key_sources).filter_by(**row))
            connection.execute(insert(key_sources), row | {"digest": files[0], "files": files, "provider": provider})

    def of(self, digests: Collection[str]) -> list[dict[str, str]]:
        """Return the faults of each source whose files are all among these, as a problem lists them."""
        ordered, given, columns = sorted(digests), set(digests), key_sources.c
        same_key = (disproofs.c.namespace == columns.namespace) & (disproofs.c.key == columns.key)
        query = select(columns.provider, columns.files, disproofs.c.record).join(disproofs, same_key)
        query = query.where(columns.namespace == self._namespace).order_by(columns.provider, columns.key)
        details: dict[str, dict[str, None]] = {}
        with self._database.read() as connection:
            for start in range(0, len(ordered), _DIGESTS_IN_A_QUERY):
                some = columns.digest.in_(ordered[start : start + _DIGESTS_IN_A_QUERY])
                for row in connection.execute(query.where(some)).all():
                    if given.issuperset(row.files):
                        details.setdefault(row.provider, {}).update(dict.fromkeys(parse_record(row.record).faults()))
        return [
            {"provider": provider, "detail": detail}
            for provider, found in details.items()
            for detail in list(found)[:_FOR_EACH_PROVIDER]
        ]

    def add_to(self, problem: Problem, digests: Collection[str]) -> None:
        """Give the refusal of a request for these files the `faults` that are known now, if the index can be read."""
        if not digests or isinstance(problem, Outage):  # asking would only make the answer wait
            return
        with contextlib.suppress(Outage, OSError):
            if found := self.of(digests):
                problem.extra["faults"] = found
            else:
                problem.extra.pop("faults", None)
