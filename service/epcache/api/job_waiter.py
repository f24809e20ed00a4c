"""Wait for jobs. However many requests wait, one task asks the index, in one query."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import NamedTuple

from fastapi.concurrency import run_in_threadpool

from epcache.domain.errors import as_problem
from epcache.store.index.database import Database
from epcache.store.namespace.jobs import JobState, states_of
from epcache_base.problems import Problem

_POLL_SECONDS = 0.1
_POLL_SECONDS_FOR_EACH_WAITER = 0.0005
"""The query grows with the waiters, and so does the pause, so that waiting takes a fixed share of the time."""


class _Waiter(NamedTuple):
    job_id: str
    known: JobState
    must_stop: Callable[[], bool]


class JobWatcher:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiters: dict[asyncio.Future[JobState], _Waiter] = {}
        self._woken = asyncio.Event()
        self._poller: asyncio.Task[None] | None = None

    async def next_state(self, job_id: str, known: JobState, must_stop: Callable[[], bool]) -> JobState:
        """Return a job's state once it is other than `known`. Raises `unavailable` in an outage, or on `must_stop`."""
        future: asyncio.Future[JobState] = asyncio.get_running_loop().create_future()
        self._waiters[future] = _Waiter(job_id, known, must_stop)
        if self._poller is None or self._poller.done():
            self._poller = asyncio.create_task(self._poll_while_awaited())
        try:
            return await future
        finally:
            del self._waiters[future]

    def wake(self) -> None:
        """Have the jobs looked at now. Any thread may call this."""
        if self._poller:
            with contextlib.suppress(RuntimeError):  # the server has stopped
                self._poller.get_loop().call_soon_threadsafe(self._woken.set)

    async def _poll_while_awaited(self) -> None:
        while self._waiters:
            with contextlib.suppress(TimeoutError):
                pause = _POLL_SECONDS + len(self._waiters) * _POLL_SECONDS_FOR_EACH_WAITER
                await asyncio.wait_for(self._woken.wait(), pause)
            self._woken.clear()
            waiters = dict(self._waiters)
            try:
                await self._poll(waiters)
            except Exception as error:
                problem = as_problem(error)
                if problem.code == "internal_error":
                    logging.getLogger("epcache").exception("The awaited jobs cannot be read")
                for future in waiters:
                    if not future.done():
                        future.set_exception(Problem(problem.code, problem.detail))

    async def _poll(self, waiters: dict[asyncio.Future[JobState], _Waiter]) -> None:
        # Asked before the query, so that a job which ends as the server stops is still answered.
        stopping = {must_stop for must_stop in {each.must_stop for each in waiters.values()} if must_stop()}
        states = await run_in_threadpool(states_of, self._database, {each.job_id for each in waiters.values()})
        queued = JobState()
        for future, waiter in waiters.items():
            if future.done():
                continue
            if (state := states.get(waiter.job_id, queued)) != waiter.known:
                future.set_result(state)
            elif waiter.must_stop in stopping:
                detail = "The server is stopping. The job is kept."
                future.set_exception(Problem("unavailable", detail, job=f"/v1/jobs/{waiter.job_id}"))
