"""Webhooks received and callbacks to send. A row is written before the response, and has all that a retry needs.

A lane is the deliveries of one model, which run one at a time. What each has put into a registry is recorded too, so
that the registry can be told when that is disproved.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from sqlalchemy import Connection, Row, Select, Text, cast, delete, func, insert, or_, select, tuple_

from epcache.store.index import holds
from epcache.store.index.database import Database
from epcache.store.index.schema import deliveries, jobs, registry_results
from epcache.store.index.search import matching
from epcache_base.problems import Problem
from epcache_client.protocol.builds import ACTIVE
from epcache_client.protocol.listings import Delivery

DeliveryRow = Row[*tuple[Any, ...]]
_ID = re.compile("[0-9a-f]{32}")
_NEWEST_FIRST = (deliveries.c.created_at.desc(), deliveries.c.id.desc())


class DeliveryOutcome(NamedTuple):
    """A delivery's status after an attempt, with the problem if it failed, or the reason if it is ignored."""

    status: Literal["pending", "succeeded", "failed", "ignored"]
    problem: Problem | None = None
    reason: str | None = None


def _insert(connection: Connection, now: float, values: Mapping[str, Any]) -> str:
    blank = {"id": secrets.token_hex(16), "status": "pending", "faults": 0, "created_at": now, "due_at": now}
    ended = {"finished_at": now} if values.get("status", "pending") != "pending" else {}
    connection.execute(insert(deliveries), {**blank, **values, **ended})
    return str(blank["id"])


def add_callbacks(connection: Connection, now: float, hooks: Iterable[str], namespace: str, job_id: str) -> None:
    """Record a callback to each of `hooks`, for a job that has ended."""
    for hook in hooks:
        about = {"hook": hook, "namespace": namespace, "direction": "out", "subject": "job.ended", "job": job_id}
        _insert(connection, now, about | {"identity": job_id, "lane": f"{hook} {job_id}", "event": {}})


def add_event(
    connection: Connection, now: float, hooks: Iterable[str], namespace: str, subject: str, event: Mapping[str, Any]
) -> None:
    """Record a callback to each of `hooks`, for something that has happened in the fleet."""
    for hook in hooks:
        about = {"hook": hook, "namespace": namespace, "direction": "out", "subject": subject}
        _insert(connection, now, about | {"identity": secrets.token_hex(16), "lane": hook, "event": {"fleet": event}})


def add_update(connection: Connection, now: float, hook: str, namespace: str, lane: str, place: str) -> None:
    """Record that the result at `place` in a registry must be brought up to date."""
    about = {"hook": hook, "namespace": namespace, "direction": "out", "subject": f"result.changed {place}"}
    _insert(connection, now, about | {"identity": secrets.token_hex(16), "lane": lane, "event": {"place": place}})


def delete_older_than(connection: Connection, before: float) -> None:
    """Delete the deliveries that ended before this time, or have been due since then because their hook is gone."""
    old = func.coalesce(deliveries.c.finished_at, deliveries.c.due_at) < before
    for row in connection.execute(select(deliveries).filter_by(status="pending").where(old)).all():
        holds.release(connection, row.namespace, f"delivery:{row.id}")
    connection.execute(delete(deliveries).where(old))


def failed_with(namespace: str, job_id: str) -> Select[Any]:
    """Return the query for the incoming deliveries that have failed with a job."""
    return select(deliveries).filter_by(namespace=namespace, status="failed", direction="in", job=job_id)


class Deliveries:
    def __init__(self, database: Database) -> None:
        self._database = database

    def record(self, received: Sequence[tuple[Mapping[str, Any], bool]]) -> list[Delivery]:
        """Insert rows, each given with whether its identity may recur. A repeat returns the earlier delivery."""
        found = []
        with self._database.write() as connection:
            for values, may_recur in received:
                columns = ("hook", "lane", "subject") if may_recur else ("hook", "identity")
                similar = select(deliveries).filter_by(**{name: values[name] for name in columns})
                last = connection.execute(similar.order_by(*_NEWEST_FIRST).limit(1)).first()
                if not (last and last.identity == values["identity"]):
                    last = _row(connection, values["namespace"], _insert(connection, self._database.now(), values))
                found.append(_to_delivery(last))
        return found

    def newest(self, namespace: str, limit: int, before: str | None, search: str = "") -> list[Delivery]:
        """Return a page of deliveries, newest first, starting after the one whose id is `before`."""
        query = select(deliveries).filter_by(namespace=namespace).order_by(*_NEWEST_FIRST).limit(limit)
        shown = (deliveries.c[name] for name in ("hook", "subject", "model", "status", "reason", "job"))
        query = query.where(matching(search, *shown, cast(deliveries.c.problem, Text)))
        with self._database.read() as connection:
            if before:
                last = _row(connection, namespace, before)
                query = query.where(tuple_(deliveries.c.created_at, deliveries.c.id) < (last.created_at, last.id))
            return [_to_delivery(row) for row in connection.execute(query)]

    def retry(self, namespace: str, delivery_id: str) -> Delivery:
        """Make a failed delivery pending again. Raises `not_found`, or `invalid_request` if it has not failed."""
        with self._database.write() as connection:
            row = _row(connection, namespace, delivery_id)
            if row.status != "failed":
                raise Problem("invalid_request", f"Only a failed delivery can be retried. This one is {row.status}.")
            return self._restart(connection, row)

    def retry_for_job(self, namespace: str, job_id: str) -> list[Delivery]:
        """Make the deliveries that have failed with a job pending again, and return them."""
        with self._database.write() as connection:
            return [self._restart(connection, row) for row in connection.execute(failed_with(namespace, job_id)).all()]

    def _restart(self, connection: Connection, row: DeliveryRow) -> Delivery:
        values = {"status": "pending", "faults": 0, "problem": None, "finished_at": None}
        if row.direction == "in":
            values |= {"job": None, "version": None}
        connection.execute(deliveries.update().filter_by(id=row.id).values(**values, due_at=self._database.now()))
        return _to_delivery(_row(connection, row.namespace, row.id))

    def due(
        self, hooks: Collection[str], limit: int, only: str | None = None, busy: Collection[str] = ()
    ) -> Sequence[DeliveryRow]:
        """Return those that can run now, oldest first, outside the `busy` lanes. `only` limits it to one id."""
        query = (
            select(deliveries)
            .outerjoin(jobs, jobs.c.id == deliveries.c.job)
            .where(deliveries.c.status == "pending", deliveries.c.due_at <= self._database.now())
            .where(deliveries.c.hook.in_(hooks), or_(jobs.c.status.is_(None), jobs.c.status.not_in(ACTIVE)))
            .where(deliveries.c.lane.not_in(busy))
            .order_by(deliveries.c.created_at)
        )
        with self._database.read() as connection:
            return connection.execute(query.where(deliveries.c.id == only) if only else query.limit(limit)).all()

    def lane_history(self, row: DeliveryRow) -> Sequence[DeliveryRow]:
        """Return the deliveries of the same hook and model that have downloaded a version, newest first."""
        query = select(deliveries).filter_by(hook=row.hook, lane=row.lane).where(deliveries.c.model.is_not(None))
        with self._database.read() as connection:
            return connection.execute(query.order_by(*_NEWEST_FIRST)).all()

    def save_progress(self, row: DeliveryRow, holding: Collection[str] = (), **values: Any) -> None:
        """Record progress. The delivery holds the blobs in `holding` until it ends."""
        with self._database.write() as connection:
            if connection.execute(_while_pending(row).values(values)).rowcount:
                holds.hold(connection, row.namespace, f"delivery:{row.id}", holding)

    def schedule_retry(self, row: DeliveryRow, problem: Problem, seconds: float) -> None:
        """Record a transient error, and make the delivery due again after `seconds`."""
        self.save_progress(
            row, problem=problem.document(), faults=row.faults + 1, due_at=self._database.now() + seconds
        )

    def finish(self, row: DeliveryRow, outcome: DeliveryOutcome) -> None:
        """End a pending delivery, and release its blobs."""
        values: dict[str, Any] = outcome._asdict()
        if outcome.problem:
            values |= {"problem": outcome.problem.document(), "faults": row.faults + 1}
        with self._database.write() as connection:
            connection.execute(_while_pending(row).values(values | {"finished_at": self._database.now()}))
            holds.release(connection, row.namespace, f"delivery:{row.id}")


def _while_pending(row: DeliveryRow) -> Any:
    return deliveries.update().filter_by(id=row.id, status="pending")


def _row(connection: Connection, namespace: str, delivery_id: str) -> DeliveryRow:
    query = select(deliveries).filter_by(namespace=namespace, id=delivery_id)
    if _ID.fullmatch(delivery_id) and (row := connection.execute(query).first()):
        return row
    raise Problem("not_found", f"There is no delivery {delivery_id!r}. /v1/deliveries lists those of the last 30 days.")


def _to_delivery(row: DeliveryRow) -> Delivery:
    return Delivery.model_validate(row._asdict())


def announce_change(connection: Connection, now: float, namespace: str, key: str) -> None:
    """Record a delivery for each place in a registry that has this key's result, which has just changed."""
    for row in connection.execute(select(registry_results).filter_by(namespace=namespace, key=key)).all():
        add_update(connection, now, row.hook, namespace, row.lane, row.place)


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
            add_update(connection, self._database.now(), namespace=self._namespace, place=place, **self._own)
