"""Run the builds of one request in this process, as many at once as a worker would."""

import copy
import secrets
import threading
import time
from collections.abc import Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from datetime import UTC, datetime
from pathlib import Path

from typing_extensions import override

from epcache.app.service import Service
from epcache.app.submission import Submitter
from epcache.build.pipeline import Pipeline
from epcache.build.shared_preparations import SharedPreparations, release_preparations
from epcache.domain.admission import Admission
from epcache.domain.budget import expected_heap
from epcache.domain.candidates import REMEMBER_REJECTION_SECONDS
from epcache.domain.preparations import preparing_first, repeated_preparations
from epcache.domain.results import Miss, Outcomes, all_or_raise
from epcache.domain.targets import Plan
from epcache.steps.progress import Progress
from epcache.store.index.records import identity_of
from epcache.store.namespace.cache import Cache
from epcache_base.problems import Problem
from epcache_client.protocol.builds import BatchRequest
from epcache_client.terminal import Show


class _ShownProgress(Progress):
    def __init__(self, show: Show, label: str, stopped: threading.Event) -> None:
        super().__init__()
        self._show = show
        self._label = label
        self._stopped = stopped

    @override
    def enter(self, phase: str) -> None:
        super().enter(phase)
        self._show(self._label + phase)

    @override
    def wait_for(self, lock: str) -> None:
        super().wait_for(lock)
        self.check()

    @override
    def wait_for_agent(self) -> None:
        super().wait_for_agent()
        self.check()

    @override
    def check(self) -> None:
        if self._stopped.is_set():
            raise CancelledError


class LocalSubmitter(Submitter):
    """It never returns a job."""

    def __init__(self, service: Service, show: Show) -> None:
        super().__init__(service)
        self._show = show
        self._rejections: dict[str, tuple[Problem, float]] = {}
        """A sidecar asks again and again."""

    @override
    def _build(self, cache: Cache, miss: Miss, received: Mapping[str, Path], title: str | None) -> Outcomes:
        builds = [plan.build for plan in miss.plans]
        with cache.sources_of(BatchRequest(builds=builds), received):
            outcomes = run_builds(cache, miss, datetime.fromtimestamp(cache.store.database.now(), UTC), self._show)
        try:
            all_or_raise(builds, outcomes)
        except Problem as problem:
            if problem.is_rejection:
                self._rejections[identity_of(miss)] = copy.copy(problem), time.monotonic() + REMEMBER_REJECTION_SECONDS
        return outcomes

    @override
    def _recent_rejection(self, cache: Cache, miss: Miss) -> Problem | None:
        problem, until = self._rejections.get(identity_of(miss), (None, 0))
        return copy.copy(problem) if until > time.monotonic() else None


def run_builds(cache: Cache, miss: Miss, asked_at: datetime, show: Show) -> Outcomes:
    """Return the outcome of every build, the cached ones included. Their files must be stored and held."""
    cache.require_agents(miss)
    stopped, admission = threading.Event(), Admission(cache.settings.worker_memory)
    cached_keys = [each.key for each in miss.cached.values()]
    job, repeated = secrets.token_hex(8), repeated_preparations(p.build for each in miss.groups for p in each.values())
    preparations = SharedPreparations(cache, job, repeated)

    def run(group: dict[int, Plan]) -> Outcomes:
        label = f"{next(iter(group.values())).build.name}: " if len(miss.groups) > 1 else ""
        progress = _ShownProgress(show, label, stopped)
        heap = sum(expected_heap(plan.target, plan.build, cache.files.size) for plan in group.values())
        with admission.admit(heap, progress.check) as share:
            return Pipeline(cache, progress, share, preparations, asked_at).run(group, miss.share_weights, cached_keys)

    outcomes: Outcomes = dict(miss.cached)
    # A memory budget is for the whole command.
    has_budget = any(plan.build.memory_budget for plan in miss.plans)
    with ThreadPoolExecutor(1 if has_budget else max(cache.settings.jobs, 1)) as threads:
        try:
            for done in as_completed([threads.submit(run, group) for group in preparing_first(miss.groups)]):
                outcomes |= done.result()
        finally:
            stopped.set()
            threads.shutdown(cancel_futures=True)
            if repeated:
                release_preparations(cache.store, cache.namespace, job)
    return outcomes
