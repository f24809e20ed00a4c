"""The helper's side of a fetch. `process.py` starts it, and describes the messages."""

import contextlib
import json
import queue
import signal
import sys
import threading
from pathlib import Path
from typing import IO

from epcache_base.digests import digest_of
from epcache_base.problems import Code, Problem, as_problem
from epcache_client.local.cache import LocalCache
from epcache_client.local.model import LocalModel
from epcache_client.sessions.outbox import Outbox
from epcache_client.sessions.records import CachedArtifact, PendingWarnings
from epcache_client.sessions.request import FetchTask, ModelRequest

_BACKGROUND_SECONDS = 3600
_REPORT_SECONDS = 15


def serve(commands: IO[bytes], events: IO[bytes]) -> None:
    """Run the task that `commands` gives. Return when the process should end, even if the fetch has not."""
    if sys.platform != "win32":  # an embedded Python may not ignore SIGPIPE
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    with commands, events:
        helper = Helper(FetchTask(*json.loads(commands.readline())), events)
        if helper.is_awaited and not helper.run_awaited(commands):
            return
    helper.run_in_background()


class Helper:
    """Fetches in a thread, and reports to the application while that waits, and to the local cache afterwards."""

    def __init__(self, task: FetchTask, events: IO[bytes]) -> None:
        # JSON has made lists of the tuples.
        local, cached = task.local and LocalModel(*task.local), task.cached and CachedArtifact(*task.cached)
        self.task = task._replace(request=ModelRequest(*task.request), local=local, cached=cached)
        self.cache = LocalCache(Path(task.cache_dir), task.max_cache_bytes)
        self.is_awaited = task.is_awaited
        self._events = events
        self._refusals: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._fetch, name="epcache", daemon=True)

    def run_awaited(self, commands: IO[bytes]) -> bool:
        """Fetch until the application stops waiting, and return whether it wants the fetch to continue."""
        self._thread.start()
        command = None
        for command in map(json.loads, commands):
            if command in ("continue", "stop"):
                break
            self._refusals.put(command["refusal"])
        self.is_awaited = False
        self._refusals.put(None)
        return bool(command == "continue")

    def run_in_background(self) -> None:
        """Send any report. Then fetch for a limited time, unless another helper does or the cache cannot be written."""
        if not self.task.is_awaited and self.task.request.is_named:
            self._send_report()
        if self.task.kind == "report":
            return
        name = digest_of([self.task.kind, self.task.request, self.task.runtime])
        with contextlib.suppress(OSError), self.cache.lock(f"fetch:{name}", 0):
            if not self.task.is_awaited:
                self._thread.start()
            self._thread.join(_BACKGROUND_SECONDS)

    def send(self, event: str, value: object = None) -> bool:
        """Tell the application of an event, and return whether it was still waiting."""
        line = json.dumps([event, value]).encode() + b"\n"
        with contextlib.suppress(OSError, ValueError):  # one of the pipe's ends is closed
            while line and self.is_awaited:
                line = line[self._events.write(line) :]
        return not line

    def warn(self, code: Code, detail: str) -> None:
        """Have a warning logged by the application, or else by the next one that opens this model."""
        if not self.send("warning", [code, detail]):
            key = self.task.request.key("warnings")
            earlier = self.cache.read(key, PendingWarnings) or PendingWarnings()
            self.cache.write(key, PendingWarnings({**earlier.by_code, code: detail}))

    def refusal(self, provider: str, device: str, compatibility: str | None) -> str | None:
        """Return what the application's provider has against an artifact; None if nothing, or if it cannot be asked."""
        return self._refusals.get() if self.send("check", [provider, device, compatibility]) else None

    def _send_report(self) -> None:
        """One at a time, so that an older report cannot overtake a newer one. A failure leaves it for a later start."""
        outbox, request = Outbox(self.cache, self.task.request), self.task.request
        with contextlib.suppress(OSError, Problem), self.cache.lock("report:", _REPORT_SECONDS):
            if not (report := outbox.waiting()):
                return
            from epcache_client.http.client import Client
            from epcache_client.protocol.fleet import MachineReport
            from epcache_client.protocol.spec import validated

            try:
                with Client(request.server, request.token) as client:
                    client.report(validated(MachineReport, report))
            except Problem as problem:
                if problem.is_transient or problem.status >= 500 or problem.code == "unauthorized":
                    raise
            outbox.mark_sent(report)

    def _fetch(self) -> None:
        try:
            from epcache_client.sessions.helper.fetcher import Fetcher  # slow, and a duplicate helper ends without it

            with contextlib.closing(Fetcher(self.task, self.cache, self)) as fetcher:
                self.send("record", fetcher.fetch())
        except Exception as error:
            problem = as_problem(error)
            is_expected = self.task.may_be_offline and problem.code == "unavailable"
            if not self.send("problem", problem.document()) and not is_expected:
                self.warn(problem.code, f"A fetch in the background failed. {problem.detail}")
