"""The jobs of one namespace."""

import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, Row, delete, func, insert, select, update

from epcache.domain.errors import Problem
from epcache.store import deliveries, holds
from epcache.store.disproofs import Disproofs
from epcache.store.schema import jobs
from epcache.store.search import matching
from epcache.store.store import Store
from epcache_client.wire import ACTIVE, AcceptedJob, BatchRequest, CompileResult, Job, Status

Outcomes = dict[int, CompileResult | Problem]
"""By the position of the build."""

BACK_TO_ROUTING = {"status": "queued", "phase": None, "worker": None, "pool": None, "round": jobs.c["round"] + 1}
_WITHOUT_LOG = select(*(column for column in jobs.c if column.name not in ("log", "outcomes")))
_ID = re.compile("[0-9a-f]{32}")


def forget(connection: Connection, before: float) -> None:
    connection.execute(delete(jobs).where(jobs.c.finished_at < before))


class JobRecords:
    """A worker's writes name the worker, and do nothing once the job has been taken from it."""

    def __init__(self, store: Store, namespace: str, callbacks: Sequence[str], keep_failed_seconds: float) -> None:
        """`callbacks` are the hooks that are told of a job's end."""
        self._store = store
        self._database = store.database
        self._namespace = namespace
        self._disproofs = Disproofs(store, namespace)
        self._callbacks = callbacks
        self._keep_failed_seconds = keep_failed_seconds

    def accept(self, order: BatchRequest, identity: str, need: str, max_queued: int, title: str | None) -> AcceptedJob:
        """Record a job, which holds its sources until it ends, or join the active one of that identity."""
        with self._database.write() as connection:
            active = connection.scalar(select(jobs.c.id).filter_by(namespace=self._namespace, identity=identity))
            job_id = active or secrets.token_hex(16)
            if not active:
                queued = select(func.count()).select_from(jobs).filter_by(namespace=self._namespace, status="queued")
                if (connection.scalar(queued) or 0) >= max_queued:
                    raise Problem("queue_full", f"{max_queued:,} jobs are waiting (max_queued_jobs). Try again later.")
                row = {"id": job_id, "namespace": self._namespace, "identity": identity, "need": need}
                blank = {"status": "queued", "results": [], "outcomes": {}, "round": 0, "attempts": 0, "log": ""}
                content: dict[str, Any] = {"request": order.model_dump(mode="json"), "created_at": self._database.now()}
                content["title"] = title or ", ".join(dict.fromkeys(b.name for b in order.builds if b.name)) or None
                content["targets"] = " ".join(dict.fromkeys(build.target for build in order.builds))
                connection.execute(insert(jobs), {**row, **blank, **content})
                holds.hold(connection, self._namespace, f"job:{job_id}", order.digests())
            job = _job(self._row(connection, _WITHOUT_LOG, job_id))
        return AcceptedJob(**dict(job), cache="joined" if active else "miss")

    def get(self, job_id: str) -> Job:
        with self._database.read() as connection:
            job = _job(self._row(connection, _WITHOUT_LOG, job_id))
        self._mark_disproved([job])
        return job

    def newest(self, limit: int, status: Status | None, before: str | None, search: str = "") -> list[Job]:
        query = _WITHOUT_LOG.filter_by(namespace=self._namespace).order_by(jobs.c.created_at.desc()).limit(limit)
        query = query.where(matching(search, jobs.c.id, jobs.c.title, jobs.c.targets, jobs.c.status))
        if status:
            query = query.filter_by(status=status)
        if before:
            query = query.where(jobs.c.created_at < self._fields(before, "created_at")[0])
        with self._database.read() as connection:
            found = [_job(row) for row in connection.execute(query)]
        self._mark_disproved(found)
        return found

    def last_failure(self, identity: str, within_seconds: float) -> Problem | None:
        """Why the latest job of that identity failed, if it did so lately."""
        query = select(jobs.c.problem).filter_by(namespace=self._namespace, past_identity=identity)
        query = query.where(jobs.c.finished_at > self._database.now() - within_seconds)
        with self._database.read() as connection:
            problem = connection.scalar(query.order_by(jobs.c.finished_at.desc()).limit(1))
        return Problem.from_document(problem) if problem else None

    def state(self, job_id: str) -> tuple[Status, str | None]:
        """Status and phase: all that a poll needs."""
        status, phase = self._fields(job_id, "status", "phase")
        return status, phase

    def is_with(self, job_id: str, worker: str) -> bool:
        return tuple(self._fields(job_id, "status", "worker")) == ("running", worker)

    def log(self, job_id: str) -> str:
        return str(self._fields(job_id, "log")[0])

    def outcomes(self, job_id: str) -> Outcomes:
        return {
            int(position): Problem.from_document(each) if "code" in each else CompileResult.model_validate(each)
            for position, each in self._fields(job_id, "outcomes")[0].items()
        }

    def start(self, job_id: str, worker: str, *, again: bool) -> int | None:
        """Returns which attempt this is; None if the job is not waiting any more.

        `again` is for after an outage, which may have swallowed only the reply to an earlier try.
        """
        if again and self.is_with(job_id, worker):
            return int(self._fields(job_id, "attempts")[0])
        values = {"status": "running", "worker": worker, "attempts": jobs.c.attempts + 1}
        with self._database.write() as connection:
            started = (
                self._update(job_id).filter_by(status="queued").values(values | {"started_at": self._database.now()})
            )
            attempt: int | None = connection.scalar(started.returning(jobs.c.attempts))
            return attempt

    def decline(self, job_id: str) -> None:
        """Have a job that has not started routed again."""
        with self._database.write() as connection:
            connection.execute(self._update(job_id).filter_by(status="queued").values(BACK_TO_ROUTING))

    def hand_back(
        self, job_id: str, worker: str, outcomes: Mapping[int, CompileResult | Problem], need: str | None
    ) -> None:
        """Neither a clean shutdown nor a need for another worker is the job's fault, so it costs no attempt."""
        done = {
            str(position): each.document() if isinstance(each, Problem) else each.model_dump(mode="json")
            for position, each in outcomes.items()
        }
        values = {**BACK_TO_ROUTING, "attempts": jobs.c.attempts - 1, "outcomes": done, "need": need or jobs.c.need}
        with self._database.write() as connection:
            connection.execute(self._update(job_id).filter_by(worker=worker).values(values))

    def report(self, job_id: str, worker: str, phase: str | None, log: str) -> None:
        storable = log.encode(errors="replace").decode().replace("\0", "\ufffd")
        with self._database.write() as connection:
            connection.execute(self._update(job_id).filter_by(worker=worker).values(phase=phase, log=storable))

    def finish(self, job_id: str, outcome: list[CompileResult] | Problem, worker: str | None = None) -> None:
        """End the job, unless it has ended, and let its sources go."""
        values: dict[str, Any] = {"identity": None, "phase": None, "outcomes": {}, "finished_at": self._database.now()}
        values["past_identity"] = jobs.c.identity
        if isinstance(outcome, Problem):
            values["status"] = "cancelled" if outcome.code == "cancelled" else "failed"
            values["problem"] = outcome.document() | {"job": f"/v1/jobs/{job_id}"}
        else:
            values |= {"status": "succeeded", "results": [answer.model_dump(mode="json") for answer in outcome]}
        ending = self._update(job_id).filter_by(worker=worker) if worker else self._update(job_id)
        with self._database.write() as connection:
            if order := connection.scalar(ending.values(values).returning(jobs.c.request)):
                sources = BatchRequest.model_validate(order).digests()
                holds.release(connection, self._namespace, f"job:{job_id}")
                holds.release(connection, self._namespace, holds.UPLOAD, sources)
                if not isinstance(outcome, Problem):
                    holds.release(connection, self._namespace, holds.RETRY, sources)
                elif self._keep_failed_seconds:
                    until = self._database.now() + self._keep_failed_seconds
                    holds.prolong(connection, self._namespace, holds.RETRY, sources, until)
                deliveries.add_calls(connection, self._database.now(), self._callbacks, self._namespace, job_id)
        self._store.collector.collect()

    def _mark_disproved(self, found: Sequence[Job]) -> None:
        self._disproofs.mark([answer for job in found for answer in job.results])
        for job in found:
            job.result = next(iter(job.results), None)

    def _update(self, job_id: str) -> Any:
        return update(jobs).filter_by(namespace=self._namespace, id=_checked(job_id)).where(jobs.c.status.in_(ACTIVE))

    def _fields(self, job_id: str, *names: str) -> Any:
        with self._database.read() as connection:
            return self._row(connection, select(*(jobs.c[name] for name in names)), job_id)

    def _row(self, connection: Connection, query: Any, job_id: str) -> Any:
        row = connection.execute(query.filter_by(namespace=self._namespace, id=_checked(job_id))).first()
        if row is None:
            raise _no_such_job(job_id)
        return row


def _checked(job_id: str) -> str:
    if not _ID.fullmatch(job_id):
        raise _no_such_job(job_id)
    return job_id


def _no_such_job(job_id: str) -> Problem:
    return Problem("not_found", f"There is no job {job_id!r}. /v1/jobs lists those of the last 30 days.")


def _job(row: Row[*tuple[Any, ...]]) -> Job:
    derived = {"url": f"/v1/jobs/{row.id}", "order": row.request, "result": next(iter(row.results), None)}
    return Job.model_validate(row._asdict() | derived)
