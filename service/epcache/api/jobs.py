"""Routes for jobs."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import PlainTextResponse, StreamingResponse
from fastapi.sse import format_sse_event

from epcache.api.context import Context, MayCompile, MayRead, Search
from epcache.app.queued_builds import Retried, retry
from epcache.store.namespace.jobs import JobState
from epcache_base.problems import Problem
from epcache_client.protocol.builds import ACTIVE, Job, JobList, Status

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])

_EVENTS = "text/event-stream"
_KEEP_ALIVE_SECONDS = 10


@router.get("")
def list_jobs(
    server: MayRead,
    status: Status | None = None,
    limit: Annotated[int, Query(ge=1, le=500)] = 50,
    before: Annotated[str | None, Query(description="A job's id; only older jobs are listed.")] = None,
    search: Search = "",
) -> JobList:
    """List the jobs of the last 30 days, newest first."""
    return JobList(jobs=server.cache.jobs.newest(limit, status, before, search))


@router.get("/{job_id}")
def read_job(job_id: str, server: MayRead) -> Job:
    """Read a job's state, with its results or its problem once it has ended."""
    return server.cache.jobs.get(job_id)


@router.get("/{job_id}/log", response_class=PlainTextResponse)
def read_log(job_id: str, server: MayRead) -> PlainTextResponse:
    """Read the end of what the job's steps have printed so far."""
    return PlainTextResponse(server.cache.jobs.log(job_id), headers={"X-Content-Type-Options": "nosniff"})


@router.get("/{job_id}/events", response_class=StreamingResponse, responses={200: {"content": {_EVENTS: {}}}})
def follow_job(job_id: str, server: MayRead) -> StreamingResponse:
    """Follow a job by server-sent events named `job`: the job now, and after each change until it has ended."""
    job = server.cache.jobs.get(job_id)
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(_events(server, job), media_type=_EVENTS, headers=headers)


@router.post("/{job_id}/cancel")
def cancel_job(job_id: str, server: MayCompile) -> Job:
    """Stop a job, for every request that waits on it."""
    server.state.lifecycle.queue.cancel(server.cache, job_id)
    job = server.cache.jobs.get(job_id)
    if job.status != "cancelled":
        raise Problem("job_finished", f"The job has already {job.status}.")
    return job


@router.post("/{job_id}/retry")
def retry_job(job_id: str, server: MayCompile) -> Retried:
    """Start a job that failed or was cancelled again, under its title. For a hook's job, start its delivery again."""
    retried = retry(server.state.submitter, server.cache, job_id)
    server.state.wake_hooks()
    return retried


async def _events(server: Context, job: Job) -> AsyncIterator[bytes]:
    watcher, must_stop = server.state.watcher, server.state.lifecycle.must_end_streams
    yield format_sse_event(data_str=job.model_dump_json(), event="job")
    # The stream just ends if the server stops or the token does. The client connects again, and learns why.
    with contextlib.suppress(Problem):
        while job.status in ACTIVE:
            try:
                async with asyncio.timeout(_KEEP_ALIVE_SECONDS):
                    await watcher.next_state(job.id, JobState(job.status, job.phase), must_stop)
            except TimeoutError:
                event = format_sse_event(comment="waiting")
            else:
                job = await run_in_threadpool(server.cache.jobs.get, job.id)
                event = format_sse_event(data_str=job.model_dump_json(), event="job")
            await run_in_threadpool(server.check_access)
            yield event
