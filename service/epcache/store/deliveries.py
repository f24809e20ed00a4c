"""The hooks' work, in and out. A row is written before a delivery is answered, and holds all that a retry needs."""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, Row, delete, func, insert, or_, select

from epcache.domain.errors import Problem
from epcache.store import holds
from epcache.store.database import Database
from epcache.store.schema import deliveries, jobs
from epcache.store.search import matching
from epcache_client.hook_wire import Delivery
from epcache_client.wire import ACTIVE

DeliveryRow = Row[*tuple[Any, ...]]
_ID = re.compile("[0-9a-f]{32}")
_NEWEST_FIRST = (deliveries.c.created_at.desc(), deliveries.c.id.desc())


def add(connection: Connection, now: float, values: Mapping[str, Any]) -> str:
    blank = {"id": secrets.token_hex(16), "status": "pending", "faults": 0, "created_at": now, "due_at": now}
    ended = {"finished_at": now} if values.get("status", "pending") != "pending" else {}
    connection.execute(insert(deliveries), {**blank, **values, **ended})
    return str(blank["id"])


def add_calls(connection: Connection, now: float, hooks: Iterable[str], namespace: str, job_id: str) -> None:
    for hook in hooks:
        about = {"hook": hook, "namespace": namespace, "direction": "out", "subject": "job.ended", "job": job_id}
        add(connection, now, about | {"identity": job_id, "lane": f"{hook} {job_id}", "event": {}})


def forget(connection: Connection, before: float) -> None:
    """Also those that still wait, for a hook that is no longer configured."""
    old = func.coalesce(deliveries.c.finished_at, deliveries.c.due_at) < before
    for row in connection.execute(select(deliveries).filter_by(status="pending").where(old)).all():
        holds.release(connection, row.namespace, f"delivery:{row.id}")
    connection.execute(delete(deliveries).where(old))


class Deliveries:
    def __init__(self, database: Database) -> None:
        self._database = database

    def record(self, arrivals: Sequence[tuple[Mapping[str, Any], bool]]) -> list[Delivery]:
        """Each comes with whether its identity may recur. A repeat gives the delivery that it repeats."""
        found = []
        with self._database.write() as connection:
            for values, may_recur in arrivals:
                same = {name: values[name] for name in ("hook", *(("lane", "subject") if may_recur else ("identity",)))}
                last = connection.execute(
                    select(deliveries).filter_by(**same).order_by(*_NEWEST_FIRST).limit(1)
                ).first()
                if not (last and last.identity == values["identity"]):
                    last = _row(connection, values["namespace"], add(connection, self._database.now(), values))
                found.append(_described(last))
        return found

    def newest(self, namespace: str, limit: int, before: str | None, search: str = "") -> list[Delivery]:
        query = select(deliveries).filter_by(namespace=namespace).order_by(*_NEWEST_FIRST).limit(limit)
        query = query.where(matching(search, *(deliveries.c[name] for name in ("hook", "subject", "model", "status"))))
        with self._database.read() as connection:
            if before:
                last = _row(connection, namespace, before)
                tie = (deliveries.c.created_at == last.created_at) & (deliveries.c.id < last.id)
                query = query.where((deliveries.c.created_at < last.created_at) | tie)
            return [_described(row) for row in connection.execute(query)]

    def retry(self, namespace: str, delivery_id: str) -> Delivery:
        with self._database.write() as connection:
            row = _row(connection, namespace, delivery_id)
            if row.status != "failed":
                raise Problem("invalid_request", f"Only a failed delivery can be retried. This one is {row.status}.")
            fresh = {"status": "pending", "faults": 0, "problem": None, "finished_at": None}
            anew = {"job": None, "version": None} if row.direction == "in" else {}
            values = {**fresh, **anew, "due_at": self._database.now()}
            connection.execute(deliveries.update().filter_by(id=row.id).values(values))
            return _described(_row(connection, namespace, row.id))

    def due(
        self, hooks: Collection[str], limit: int, only: str | None = None, busy: Collection[str] = ()
    ) -> Sequence[DeliveryRow]:
        """Those that wait neither for a job, nor for their next try, nor in a `busy` lane, oldest first."""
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

    def of_lane(self, row: DeliveryRow) -> Sequence[DeliveryRow]:
        """The deliveries of the same hook and model that have got as far as a version, newest first."""
        query = select(deliveries).filter_by(hook=row.hook, lane=row.lane).where(deliveries.c.model.is_not(None))
        with self._database.read() as connection:
            return connection.execute(query.order_by(*_NEWEST_FIRST)).all()

    def note(self, row: DeliveryRow, holding: Collection[str] = (), **values: Any) -> None:
        """Record progress. The delivery holds the blobs in `holding` until it ends."""
        with self._database.write() as connection:
            if connection.execute(_while_pending(row).values(values)).rowcount:
                holds.hold(connection, row.namespace, f"delivery:{row.id}", holding)

    def put_off(self, row: DeliveryRow, problem: Problem, seconds: float) -> None:
        self.note(row, problem=problem.document(), faults=row.faults + 1, due_at=self._database.now() + seconds)

    def finish(self, row: DeliveryRow, outcome: Problem | str | None) -> None:
        """With its problem, with the reason for ignoring it, or with None for success."""
        values: dict[str, Any] = {"status": "ignored" if outcome else "succeeded", "problem": None, "reason": outcome}
        if isinstance(outcome, Problem):
            values = {"status": "failed", "problem": outcome.document(), "faults": row.faults + 1}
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


def _described(row: DeliveryRow) -> Delivery:
    return Delivery.model_validate(row._asdict())
