"""The results that registries have been told of, so that each can be told again when its result is disproved."""

from collections.abc import Collection, Mapping
from typing import Any

from sqlalchemy import Connection, Row, delete, insert, select

from epcache.store.index import deliveries
from epcache.store.index.database import Database
from epcache.store.index.deliveries import DeliveryRow
from epcache.store.index.schema import registry_results


def announce(connection: Connection, now: float, namespace: str, key: str) -> None:
    """Record a delivery for each place in a registry that has this key's result, which has just changed."""
    for row in connection.execute(select(registry_results).filter_by(namespace=namespace, key=key)).all():
        deliveries.add_update(connection, now, row.hook, namespace, row.lane, row.place)


class RegistryResults:
    """Those of one delivery's hook and model. A *place* is where one result is in the registry, such as a tag."""

    def __init__(self, database: Database, delivery: DeliveryRow) -> None:
        self._database = database
        self._own = {"hook": delivery.hook, "lane": delivery.lane}
        self._namespace = delivery.namespace

    def get(self, place: str) -> dict[str, Any] | None:
        """Return the record of what is at `place`."""
        with self._database.read() as connection:
            query = select(registry_results.c.record).filter_by(**self._own, place=place, namespace=self._namespace)
            return connection.scalars(query).first()

    def all(self) -> list[Row[Any]]:
        """Return the `place` and the `record` of each result."""
        query = select(registry_results.c.place, registry_results.c.record).filter_by(**self._own)
        with self._database.read() as connection:
            return list(connection.execute(query))

    def put(self, place: str, keys: Collection[str], record: Mapping[str, Any]) -> None:
        """Record what is at `place` now, and the keys of its artifacts. With no keys, forget the place."""
        with self._database.write() as connection:
            connection.execute(delete(registry_results).filter_by(**self._own, place=place))
            for key in keys:
                row = {"place": place, "key": key, "namespace": self._namespace, "record": record}
                connection.execute(insert(registry_results), self._own | row)

    def announce(self, place: str) -> None:
        """Record a delivery that brings `place` up to date."""
        with self._database.write() as connection:
            deliveries.add_update(connection, self._database.now(), namespace=self._namespace, place=place, **self._own)
