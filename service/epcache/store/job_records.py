"""The jobs of one namespace."""

import secrets
import time
from typing import Any

from sqlalchemy import Connection, Row, delete, insert, select, update

from epcache.problems import Problem
from epcache.store import holds
from epcache.store.schema import jobs
from epcache.store.store import Store
from epcache.wire import ACTIVE, Accepted, Answer, Job, Order, Status

KEEP_SECONDS = 30 * 24 * 3600
_WITHOUT_LOG = select(*(column for column in jobs.c if column.name != "log"))


class JobRecords:
    def __init__(self, store: Store, namespace: str) -> None:
        self._store = store
        self._namespace = namespace

    def accept(self, order: Order, identity: str) -> Accepted:
        """Record a job, which holds its sources until it ends, or join the active one of that identity."""
        with self._store.database.write() as connection:
            active = connection.scalar(select(jobs.c.id).filter_by(namespace=self._namespace, identity=identity))
            job_id = active or secrets.token_hex(16)
            if not active:
                row = {"id": job_id, "namespace": self._namespace, "identity": identity, "status": "queued"}
                blank = {"results": [], "attempts": 0, "log": "", "created_at": time.time()}
                connection.execute(insert(jobs), {**row, **blank, "request": order.model_dump(mode="json")})
                holds.hold(connection, self._namespace, f"job:{job_id}", order.digests())
            return Accepted(**dict(self._read(connection, job_id)), cache="joined" if active else "miss")

    def get(self, job_id: str) -> Job:
        with self._store.database.read() as connection:
            return self._read(connection, job_id)

    def newest(self, limit: int, status: Status | None, before: str | None) -> list[Job]:
        query = _WITHOUT_LOG.filter_by(namespace=self._namespace).order_by(jobs.c.created_at.desc()).limit(limit)
        if status:
            query = query.filter_by(status=status)
        if before:
            query = query.where(jobs.c.created_at < self._field(before, "created_at"))
        with self._store.database.read() as connection:
            return [_job(row) for row in connection.execute(query)]

    def state(self, job_id: str) -> tuple[Status, str | None]:
        """Status and phase: all that a poll needs."""
        return self._field(job_id, "status"), self._field(job_id, "phase")

    def log(self, job_id: str) -> str:
        return str(self._field(job_id, "log"))

    def start(self, job_id: str) -> int | None:
        """Mark the job as running and return which attempt this is; None if it has ended."""
        with self._store.database.write() as connection:
            values = {"status": "running", "started_at": time.time(), "attempts": jobs.c.attempts + 1}
            attempt: int | None = connection.scalar(self._active(job_id).values(values).returning(jobs.c.attempts))
            return attempt

    def requeue(self, job_id: str) -> None:
        """A clean shutdown is not the job's fault, so it costs no attempt."""
        with self._store.database.write() as connection:
            connection.execute(self._active(job_id).values(status="queued", phase=None, attempts=jobs.c.attempts - 1))

    def report(self, job_id: str, phase: str | None, log: str) -> None:
        with self._store.database.write() as connection:
            connection.execute(self._active(job_id).values(phase=phase, log=log))

    def finish(self, job_id: str, outcome: list[Answer] | Problem) -> bool:
        """End the job and let its sources go. Returns False if it had already ended."""
        values: dict[str, Any] = {"identity": None, "phase": None, "finished_at": time.time()}
        if isinstance(outcome, Problem):
            values["status"] = "cancelled" if outcome.code == "cancelled" else "failed"
            values["problem"] = outcome.document() | {"job": f"/v1/jobs/{job_id}"}
        else:
            values |= {"status": "succeeded", "results": [answer.model_dump(mode="json") for answer in outcome]}
        with self._store.database.write() as connection:
            order = connection.scalar(self._active(job_id).values(values).returning(jobs.c.request))
            if order is None:
                return False
            holds.release(connection, self._namespace, f"job:{job_id}")
            if isinstance(outcome, Problem):
                holds.release_uploads(connection, self._namespace, Order.model_validate(order).digests())
        self._store.collect()
        return True

    def _active(self, job_id: str) -> Any:
        return update(jobs).filter_by(namespace=self._namespace, id=job_id).where(jobs.c.status.in_(ACTIVE))

    def _field(self, job_id: str, name: str) -> Any:
        with self._store.database.read() as connection:
            return self._row(connection, select(jobs.c[name]), job_id)[0]

    def _read(self, connection: Connection, job_id: str) -> Job:
        return _job(self._row(connection, _WITHOUT_LOG, job_id))

    def _row(self, connection: Connection, query: Any, job_id: str) -> Any:
        row = connection.execute(query.where(jobs.c.namespace == self._namespace, jobs.c.id == job_id)).first()
        if row is None:
            raise Problem("not_found", f"There is no job {job_id!r}. /v1/jobs lists those of the last 30 days.")
        return row


def active_jobs(store: Store) -> list[tuple[str, str]]:
    """The namespace and id of each, oldest first."""
    query = select(jobs.c.namespace, jobs.c.id).where(jobs.c.identity.is_not(None)).order_by(jobs.c.created_at)
    with store.database.read() as connection:
        return [(namespace, job_id) for namespace, job_id in connection.execute(query)]


def forget_old_jobs(store: Store) -> list[str]:
    with store.database.write() as connection:
        old = delete(jobs).where(jobs.c.finished_at < time.time() - KEEP_SECONDS)
        return list(connection.scalars(old.returning(jobs.c.id)))


def _job(row: Row[*tuple[Any, ...]]) -> Job:
    derived = {"url": f"/v1/jobs/{row.id}", "order": row.request, "result": next(iter(row.results), None)}
    return Job.model_validate(row._asdict() | derived)
