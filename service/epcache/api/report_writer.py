"""Write the reports that arrive together in one transaction. Each is answered only once it is stored."""

import asyncio

from fastapi.concurrency import run_in_threadpool

from epcache.app.service import Service
from epcache.store.namespace.reports import Received, store_reports
from epcache_base.problems import Problem

_MAX_WAITING = 2000
_PAUSE_SECONDS, _MOST_PAUSES = 0.001, 20


class ReportWriter:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._waiting: list[Received] = []
        self._writing = asyncio.Lock()
        self._next_write: asyncio.Task[None] | None = None

    async def add(self, report: Received) -> None:
        """Return once the report is in the index. Raises `rate_limited` if too many are waiting."""
        if len(self._waiting) >= _MAX_WAITING:
            raise Problem("rate_limited", "Too many reports are waiting. Send it later.", retry_after=60)
        self._waiting.append(report)
        if self._next_write is None:
            self._next_write = asyncio.create_task(self._write())
        await asyncio.shield(self._next_write)

    async def _write(self) -> None:
        async with self._writing:
            # A transaction costs more than a report, so it waits for as long as more keep coming.
            for _ in range(_MOST_PAUSES):
                count = len(self._waiting)
                await asyncio.sleep(_PAUSE_SECONDS)
                if len(self._waiting) == count:
                    break
            batch, self._waiting, self._next_write = self._waiting, [], None
            await run_in_threadpool(store_reports, self._service.store.database, self._service.settings, batch)
