"""An agent's line to its server: it asks what to do, which also shows that it is alive."""

import contextlib
import logging
import math
import random
import threading
import time

from epcache_base.problems import Problem
from epcache_client.http.connection import Connection
from epcache_client.protocol.agents import Announcement, Assignment, Joined, Progress

_IDLE = Assignment(task=None, call=None)
_FINAL_CODES = ("unauthorized", "forbidden", "not_found")
_RETRIED_AT_FIRST = ("unavailable", "rate_limited")
_LEAVE_SECONDS = 3

logger = logging.getLogger("epcache")


def join(server: Connection, announcement: Announcement) -> Joined:
    """Announce an agent, once the server can be reached. Raises the server's refusal."""
    has_warned = False
    while True:
        try:
            return server.request(Joined, "POST", "/v1/agents", content=announcement.model_dump_json())
        except Problem as problem:
            if problem.code == "not_found":
                detail = "The server has no route for agents. Check its address, or upgrade it."
                raise Problem("not_epcache", detail) from None
            if problem.code not in _RETRIED_AT_FIRST:
                raise
            if not has_warned:
                logger.warning("Waiting for the server: %s", problem.detail)
            has_warned = True
        time.sleep(random.uniform(1, 3))


class Contact:
    """Keeps `assignment` up to date from a thread of its own, so that long work does not look like silence."""

    def __init__(self, server: Connection, joined: Joined) -> None:
        """`server` is for this alone, and repeats no request."""
        self.url = f"/v1/agents/{joined.id}"
        self.assignment = _IDLE
        self.changed = threading.Event()
        self.refusal: Problem | None = None
        """Why the server will hear no more of this agent."""
        self._server = server
        self._silence_seconds = joined.silence_seconds
        self._closed = threading.Event()
        threading.Thread(target=self._keep_asking, daemon=True).start()

    def leave(self) -> None:
        """Tell the server, so that another agent gets the task at once."""
        self._closed.set()
        with contextlib.suppress(Problem):
            self._server.send("DELETE", self.url, timeout=_LEAVE_SECONDS)

    def _keep_asking(self) -> None:
        lost_at = math.inf
        while not (self._closed.is_set() or self.refusal):
            asked_at = time.monotonic()
            try:
                self._set(self._ask())
            except Problem as problem:
                if problem.code in _FINAL_CODES:
                    self.refusal = problem
                elif lost_at == math.inf and not self._closed.is_set():
                    logger.warning("The server cannot be reached: %s", problem.detail)
                lost_at = min(lost_at, asked_at)
                if self.refusal or time.monotonic() - lost_at > self._silence_seconds:  # the task is another's by now
                    self._set(_IDLE)
                self._closed.wait(random.uniform(0.5, 1.5) * min(self._silence_seconds / 10, 2))
                continue
            if lost_at < math.inf:
                logger.info("The server answers again")
            lost_at = math.inf

    def _ask(self) -> Assignment:
        task, call = self.assignment.task, self.assignment.call
        known = Progress(task=task, call=call.id if call else None).model_dump_json()
        # The server answers within a quarter of this, so a dead connection is replaced before the task is lost.
        timeout = self._silence_seconds / 2
        return self._server.request(Assignment, "POST", f"{self.url}/poll", content=known, timeout=timeout)

    def _set(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self.changed.set()
