"""What a route can reach: the server, and the caller's own namespace."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from fastapi import Depends, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from epcache.api.access import Authenticator, Caller
from epcache.api.metrics import Metrics
from epcache.app.lifecycle import Lifecycle
from epcache.app.service import Service
from epcache.app.submission import Submitter
from epcache.domain.errors import Problem
from epcache.store.cache import Cache
from epcache.store.tokens import Scope
from epcache_client.wire import ACTIVE, AcceptedJob, BatchRequest, CacheState, CompileResult, Status

_POLL_SECONDS = 0.1
_BEARER = HTTPBearer(auto_error=False, description="Needed once any token has been made.")


class ApiState:
    def __init__(self, service: Service, lifecycle: Lifecycle) -> None:
        self.service = service
        self.lifecycle = lifecycle
        self.in_fleet = service.store.database.is_shared
        self.submitter = Submitter(service, lifecycle.wake)
        self.targets = self.submitter.targets
        self.authenticator = Authenticator(service)
        self.metrics = Metrics(service)
        self.hooks = None
        if service.settings.hooks:  # only in a server, so that a worker needs none of the hooks' secrets
            from epcache.hooks.runner import Runner

            self.hooks = Runner(service, self.submitter, lifecycle.draining)
        self._polls: dict[tuple[str, str], asyncio.Task[tuple[Status, str | None, bool]]] = {}

    def wake_hooks(self) -> None:
        """Have the deliveries that were just recorded started at once."""
        if self.hooks:
            self.hooks.wake()

    def count(self, namespace: str, result: CacheState, saved_seconds: float) -> None:
        self.metrics.lookups[result].inc()
        self.service.tallies.add(namespace, result, saved_seconds)

    def next_poll(self, cache: Cache, job_id: str) -> Awaitable[tuple[Status, str | None, bool]]:
        """A job's status and phase, and whether the server must stop waiting. All who follow it share one query."""
        key = (cache.namespace, job_id)

        async def poll() -> tuple[Status, str | None, bool]:
            loop, ended = asyncio.get_running_loop(), asyncio.Event()
            self.lifecycle.on_job_end[job_id] = lambda: loop.call_soon_threadsafe(ended.set)
            try:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(ended.wait(), _POLL_SECONDS)
                # In a fleet, other workers may still end the job.
                must_stop = self.lifecycle.is_overdue if self.in_fleet else self.lifecycle.is_drained
                return *await run_in_threadpool(cache.jobs.state, job_id), must_stop
            finally:
                del self._polls[key]
                self.lifecycle.on_job_end.pop(job_id, None)

        if key not in self._polls:
            self._polls[key] = asyncio.create_task(poll())
        return asyncio.shield(self._polls[key])


@dataclass(frozen=True)
class Context:
    process: ApiState
    caller: Caller
    cache: Cache

    def submit(self, order: BatchRequest, received: Mapping[str, Path]) -> list[CompileResult] | AcceptedJob:
        outcome = self.process.submitter.submit(self.cache, order, received, lambda: self.caller.require("compile"))
        self.count(outcome)
        return outcome

    def count(self, outcome: Sequence[CompileResult] | AcceptedJob) -> None:
        if isinstance(outcome, AcceptedJob):
            self.process.count(self.caller.namespace, outcome.cache, 0)
        else:
            saved = sum(each.report.startup.without_artifact_seconds for each in outcome)
            self.process.count(self.caller.namespace, "hit", saved)

    async def follow(self, job_id: str) -> AsyncIterator[tuple[Status, str | None]]:
        """The job's status and phase, many times a second, until it has ended."""
        while True:
            status, phase, must_stop = await self.process.next_poll(self.cache, job_id)
            yield status, phase
            if status not in ACTIVE:
                return
            if must_stop:
                raise Problem("unavailable", "The server is stopping. The job is kept.", job=f"/v1/jobs/{job_id}")

    async def wait_for(self, accepted: AcceptedJob, request: Request) -> list[CompileResult]:
        polls = itertools.count(1)
        async for _ in self.follow(accepted.id):
            if next(polls) % 10 == 0 and await request.is_disconnected():
                raise Problem("incomplete_upload", "The client has gone. The job goes on.")
        return accepted.adopt(await run_in_threadpool(self.cache.jobs.get, accepted.id))


async def _process(request: Request) -> ApiState:
    process: ApiState = request.app.state.process
    return process


Anyone = Annotated[ApiState, Depends(_process)]


def _with_scope(scope: Scope) -> Callable[..., Context]:
    def context(
        request: Request, process: Anyone, bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(_BEARER)]
    ) -> Context:
        caller = process.authenticator.admit(request, bearer.credentials if bearer else None)
        caller.require(scope)
        return Context(process, caller, process.service.cache(caller.namespace))

    return context


Search = Annotated[
    str, Query(max_length=200, pattern=r"^[^\x00]*$", description="Only those in which each of these words occurs.")
]
MayRead = Annotated[Context, Depends(_with_scope("read"))]
MayCompile = Annotated[Context, Depends(_with_scope("compile"))]
MayAdminister = Annotated[Context, Depends(_with_scope("admin"))]
