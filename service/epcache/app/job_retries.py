"""Run a job again, as whoever started it would."""

from epcache.app.submission import Submitter
from epcache.store.index.deliveries import Deliveries
from epcache.store.namespace.cache import Cache
from epcache_base.problems import Problem
from epcache_client.protocol.builds import AcceptedJob, CompileResult, OpenModel
from epcache_client.protocol.deliveries import Delivery


class Retried(OpenModel):
    """One of the three is set."""

    job: AcceptedJob | None = None
    results: list[CompileResult] = []
    """If all have been compiled meanwhile."""
    delivery: Delivery | None = None
    """For a hook's job, the delivery, which starts a job of its own and then tells the registry."""


def retry(submitter: Submitter, cache: Cache, job_id: str) -> Retried:
    """Submit a job's builds again under its title. Raises `invalid_request` unless it failed or was cancelled."""
    job, deliveries = cache.jobs.get(job_id), Deliveries(cache.store.database)
    if not job.problem:
        raise Problem(
            "invalid_request", f"Only a job that failed or was cancelled can be retried. This one is {job.status}."
        )
    if restarted := deliveries.retry_for_job(cache.namespace, job.id):
        return Retried(delivery=restarted[0])
    try:
        found = submitter.submit(cache, job.order, {}, title=job.title)
    except Problem as problem:
        if problem.code == "missing_uploads":
            problem.detail = "The job's files are gone, so send the model again. keep_failed_hours keeps them."
        raise
    submitter.count(cache, found)
    return Retried(job=found) if isinstance(found, AcceptedJob) else Retried(results=found)
