"""What every route can reach."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from fastapi import Depends, Request
from fastapi.concurrency import run_in_threadpool

from epcache.jobs.runner import Runner
from epcache.keys import digest_of
from epcache.problems import Problem
from epcache.service import Service
from epcache.wire import ACTIVE, Accepted, Answer, Order, Status

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Context:
    service: Service
    runner: Runner

    def submit(self, order: Order, received: Mapping[str, Path]) -> list[Answer] | Accepted:
        """Answer from the cache, or record a job. From then on the job no longer depends on the request."""
        if answers := self.service.pipeline.cached(order):
            return answers
        with self.service.sources_of(order, received):
            job = self.service.jobs.accept(order, digest_of(order.model_dump(mode="json")))
        self.runner.enqueue(self.service.namespace, job.id)
        return job

    async def follow(self, job_id: str) -> AsyncIterator[tuple[Status, str | None]]:
        """The job's status and phase, many times a second, until it has ended."""
        while True:
            stopped = self.runner.stopped.is_set()
            state = await run_in_threadpool(self.service.jobs.state, job_id)
            yield state
            if state[0] not in ACTIVE:
                return
            if stopped:
                detail = "The server is stopping. The job is kept, and runs when the server starts again."
                raise Problem("unavailable", detail, job=f"/v1/jobs/{job_id}")
            await asyncio.sleep(_POLL_SECONDS)

    async def wait_for(self, accepted: Accepted) -> list[Answer]:
        async for _ in self.follow(accepted.id):
            pass
        job = await run_in_threadpool(self.service.jobs.get, accepted.id)
        if job.problem:
            raise Problem.from_document(job.problem.model_dump())
        return accepted.adopt(job.results)


async def _context(request: Request) -> Context:
    context: Context = request.app.state.context
    return context


Server = Annotated[Context, Depends(_context)]
