"""The jobs of one namespace, as their users see them."""

import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from pydantic import ValidationError
from sqlalchemy import Connection, Select, delete, func, insert, select, update

from epcache.domain.bundle_layout import BundleLayout
from epcache.domain.results import Outcomes, all_or_raise
from epcache.store.index import deliveries, holds, usage
from epcache.store.index.database import Database
from epcache.store.index.disproof_record import Faults
from epcache.store.index.records import JobRecord
from epcache.store.index.schema import artifacts, blobs, bundles, jobs, tasks
from epcache.store.index.search import labels_of, matching
from epcache.store.namespace.disproofs import Disproofs
from epcache.store.store import Store
from epcache_base.problems import Problem
from epcache_client.protocol.builds import ACTIVE, CompileResult, Job, Status
from epcache_client.protocol.manifest import Actor

MAX_LOG_CHARACTERS = 256 * 1024
FILES_GONE = "The job's files are gone, so send the model again. keep_failed_hours keeps them."
IS_ACTIVE = jobs.c.status.in_(ACTIVE)
_WITHOUT_LOG = select(*(column for column in jobs.c if column.name not in ("log", "outcomes")))
_WORTH_A_RETRY = ("cancelled", "internal_error", "missing_uploads")
"""Beside the transient errors."""
_ID = re.compile("[0-9a-f]{32}")


class JobState(NamedTuple):
    status: Status = "queued"
    phase: str | None = None


def states_of(database: Database, job_ids: Collection[str]) -> dict[str, JobState]:
    """Return the state of each job, in one query. Those that simply wait, which are most, are left out."""
    query = select(jobs.c.id, jobs.c.status, jobs.c.phase).where(jobs.c.id.in_(job_ids))
    with database.read() as connection:
        rows = connection.execute(query.where((jobs.c.status != "queued") | jobs.c.phase.is_not(None)))
        return {job_id: JobState(status, phase) for job_id, status, phase in rows}


def delete_older_than(connection: Connection, before: float) -> None:
    """Delete the jobs that ended before that time."""
    connection.execute(delete(jobs).where(jobs.c.finished_at < before))


class Jobs:
    """A method that is given a job's id raises `not_found` if the namespace has no such job."""

    def __init__(
        self,
        store: Store,
        namespace: str,
        callbacks: Sequence[str],
        keep_failed_seconds: float,
        actor: Actor | None = None,
    ) -> None:
        """`callbacks` are the hooks that are told of a job's end. `actor` is who asks for the jobs that are added."""
        self._actor = actor
        self._faults = Faults(store.database, namespace)
        self._database = store.database
        self._namespace = namespace
        self._disproofs = Disproofs(store, namespace)
        self._callbacks = callbacks
        self._keep_failed_seconds = keep_failed_seconds

    def find_active(self, connection: Connection, identity: str) -> str | None:
        """Return the id of the job that identical requests share, while it has not ended."""
        return connection.scalars(select(jobs.c.id).filter_by(namespace=self._namespace, identity=identity)).first()

    def add(self, connection: Connection, record: JobRecord, identity: str, cached: Outcomes, title: str | None) -> str:
        """Record a job, which holds its sources until it ends, and return its id. `cached` are builds that are done."""
        job_id, request = secrets.token_hex(16), record.request()
        row = {
            "id": job_id,
            "namespace": self._namespace,
            "identity": identity,
            "status": "queued",
            "asked_by": self._actor and self._actor.model_dump(),
            "record": record.model_dump(mode="json"),
            "outcomes": _dump(cached),
            "created_at": self._database.now(),
            "title": title or ", ".join(dict.fromkeys(build.name for build in request.builds if build.name)) or None,
            "targets": " ".join(dict.fromkeys(build.target for build in request.builds)),
            "labels": " ".join(dict.fromkeys(labels_of(build.options) for build in record.builds)),
        }
        connection.execute(insert(jobs), {**row, "results": [], "log": ""})
        holds.hold(connection, self._namespace, f"job:{job_id}", request.digests())
        usage.count_in_job(connection, self._namespace, cached.values())
        return job_id

    def get(self, job_id: str) -> Job:
        """Return a job, with its results or its problem once it has ended."""
        with self._database.read() as connection:
            row = self._row(connection, _WITHOUT_LOG, job_id)
        return self._describe([row])[0]

    def hits_so_far(self, job_id: str) -> list[CompileResult]:
        """Return the results of an active job's builds that were cached."""
        with self._database.read() as connection:
            outcomes = self._row(connection, select(jobs.c.outcomes), job_id).outcomes
        return [CompileResult.model_validate(each) for each in outcomes.values() if each.get("cache") == "hit"]

    def newest(self, limit: int, status: Status | None, before: str | None, search: str = "") -> list[Job]:
        """Return a page of jobs, newest first. `before` is the id of the last one on the page before."""
        query = _WITHOUT_LOG.filter_by(namespace=self._namespace).order_by(jobs.c.created_at.desc()).limit(limit)
        query = query.where(matching(search, jobs.c.id, jobs.c.title, jobs.c.targets, jobs.c.status, jobs.c.labels))
        if status:
            query = query.filter_by(status=status)
        with self._database.read() as connection:
            if before:
                query = query.where(jobs.c.created_at < self._row(connection, _WITHOUT_LOG, before).created_at)
            rows = connection.execute(query).all()
        return self._describe(rows)

    def latest(self, identity: str) -> Job | None:
        """Return the last job of that identity, whether or not it has ended."""
        own = _WITHOUT_LOG.filter_by(namespace=self._namespace).order_by(jobs.c.created_at.desc()).limit(1)
        with self._database.read() as connection:
            row = connection.execute(own.filter_by(identity=identity)).first()
            row = row or connection.execute(own.filter_by(past_identity=identity)).first()
        return self._describe([row])[0] if row else None

    def targets_of(self, titles: Collection[str]) -> set[str]:
        """Return the targets of the jobs that have one of these titles."""
        query = select(jobs.c.targets).filter_by(namespace=self._namespace).where(jobs.c.title.in_(titles)).distinct()
        with self._database.read() as connection:
            return {target for each in connection.scalars(query) for target in (each or "").split()}

    def last_failure(self, identity: str, within_seconds: float) -> Problem | None:
        """Return why the latest job of that identity failed, if it did so lately."""
        query = select(jobs.c.problem).filter_by(namespace=self._namespace, past_identity=identity)
        query = query.where(jobs.c.finished_at > self._database.now() - within_seconds)
        with self._database.read() as connection:
            problem = connection.scalar(query.order_by(jobs.c.finished_at.desc()).limit(1))
        return Problem.from_document(problem) if problem else None

    def log(self, job_id: str) -> str:
        """Return the end of what a job's steps have printed, build after build."""
        with self._database.read() as connection:
            return self._log(connection, job_id)

    def settle(self, connection: Connection, job_id: str, outcomes: Outcomes, log: str) -> None:
        """Add the outcomes and the log of a task that has been deleted. With its last task, the job ends."""
        job = self._row(connection, select(jobs), job_id)
        if job.status not in ACTIVE:
            return
        usage.count_in_job(connection, self._namespace, outcomes.values())
        done = job.outcomes | _dump(outcomes)
        # What was a hit when the job was accepted may have been evicted since. It is then given a task.
        hits = {each["key"] for each in job.outcomes.values() if each.get("cache") == "hit"}
        stored = select(artifacts.c.key).filter_by(namespace=self._namespace).where(artifacts.c.key.in_(hits))
        gone = hits.difference(connection.scalars(stored))
        done = {position: each for position, each in done.items() if each.get("key") not in gone}
        values = {"outcomes": done, "log": (job.log + log)[-MAX_LOG_CHARACTERS:]}
        connection.execute(update(jobs).filter_by(id=job_id).values(values))
        if len(done) >= len(job.record["builds"]):
            self.finish_with_outcomes(connection, job_id)

    def finish_with_outcomes(self, connection: Connection, job_id: str) -> None:
        """End a job all of whose builds have an outcome."""
        job = self._row(connection, select(jobs), job_id)
        outcomes = {
            int(position): Problem.from_document(each) if "code" in each else CompileResult.model_validate(each)
            for position, each in job.outcomes.items()
        }
        try:
            results = all_or_raise(JobRecord.model_validate(job.record).request().builds, outcomes)
        except Problem as problem:
            self.finish(connection, job_id, problem)
        else:
            self.finish(connection, job_id, results)

    def finish(self, connection: Connection, job_id: str, outcome: list[CompileResult] | Problem) -> None:
        """End a job, unless it has ended, and release its sources. The caller then runs the collector."""
        job, now = self._row(connection, _WITHOUT_LOG, job_id), self._database.now()
        if job.status not in ACTIVE:
            return
        values: dict[str, Any] = {"identity": None, "past_identity": job.identity, "phase": None, "outcomes": {}}
        if isinstance(outcome, Problem):
            values["status"] = "cancelled" if outcome.code == "cancelled" else "failed"
            values["labels"] = f"{job.labels or ''} {outcome.code}"
            values["problem"] = outcome.document() | {"job": f"/v1/jobs/{job_id}"}
        else:
            values |= {"status": "succeeded", "results": [result.model_dump(mode="json") for result in outcome]}
        log = self._log(connection, job_id)
        connection.execute(update(jobs).filter_by(id=job_id).values(**values, log=log, finished_at=now))
        connection.execute(delete(tasks).filter_by(job=job_id))
        sources = JobRecord.model_validate(job.record).request().digests()
        holds.release(connection, self._namespace, f"job:{job_id}")
        holds.release(connection, self._namespace, holds.UPLOAD, sources)
        if not isinstance(outcome, Problem):
            holds.release(connection, self._namespace, holds.RETRY, sources)
        elif self._keep_failed_seconds:
            holds.prolong(connection, self._namespace, holds.RETRY, sources, now + self._keep_failed_seconds)
        deliveries.add_callbacks(connection, now, self._callbacks, self._namespace, job_id)

    def _log(self, connection: Connection, job_id: str) -> str:
        ended = self._row(connection, select(jobs.c.log), job_id).log
        going = connection.scalars(select(tasks.c.log).filter_by(job=job_id).order_by(tasks.c.position))
        return "".join([ended, *going])[-MAX_LOG_CHARACTERS:]

    def _describe(self, rows: Sequence[Any]) -> list[Job]:
        found = [_job(row._asdict()) for row in rows]
        self._disproofs.mark_disproved([result for job in found for result in job.results])
        for job in found:
            job.result = next(iter(job.results), None)
            if job.problem and (job.problem.transient or job.problem.code in _WORTH_A_RETRY):
                job.retryable = self._has_files(job)
                job.no_retry = None if job.retryable else FILES_GONE
            # Not stored with the problem, since more may be found later, and a reinstatement may undo it.
            if job.problem and (faults := self._faults.of(job.order.digests())):
                job.problem = job.problem.model_copy(update={"faults": faults})
        return found

    def _has_files(self, job: Job) -> bool:
        digests = job.order.digests()
        layouts = select(bundles.c.layout).filter_by(namespace=self._namespace).where(bundles.c.key.in_(job.bundles))
        stored = select(func.count()).select_from(blobs).filter_by(namespace=self._namespace)
        with self._database.read() as connection:
            # A delivery downloads the files again.
            if connection.execute(deliveries.failed_with(self._namespace, job.id)).first():
                return True
            found = connection.scalars(layouts).all() if job.bundles else []
            if len(found) < len(job.bundles):
                return False
            for layout in found:
                digests.update(BundleLayout.model_validate_json(layout).folder.values())
            return connection.scalar(stored.where(blobs.c.digest.in_(digests))) == len(digests)

    def _row(self, connection: Connection, query: Select[Any], job_id: str) -> Any:
        own = query.filter_by(namespace=self._namespace, id=job_id)
        if _ID.fullmatch(job_id) and (row := connection.execute(own).first()):
            return row
        raise Problem("not_found", f"There is no job {job_id!r}. /v1/jobs lists those of the last 30 days.")


def _dump(outcomes: Outcomes) -> dict[str, Any]:
    return {
        str(position): each.document() if isinstance(each, Problem) else each.model_dump(mode="json")
        for position, each in outcomes.items()
    }


def _job(row: Mapping[str, Any]) -> Job:
    order = JobRecord.model_validate(row["record"]).request()
    problem = row["problem"] and Problem.from_document(row["problem"]).document()
    fields = {**row, "url": f"/v1/jobs/{row['id']}", "order": order, "result": None, "problem": problem}
    fields["bundles"] = row["bundles"] or []
    try:
        return Job.model_validate(fields)
    except ValidationError:
        unreadable = Problem("newer_store", "A newer epcache wrote this job's results. Submit it again.")
        return Job.model_validate(fields | {"status": "failed", "results": [], "problem": unreadable.document()})
