"""What a route can reach: the server, and the caller's own namespace."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated
from urllib.parse import unquote

from anyio import CapacityLimiter
from fastapi import Depends, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.security import HTTPAuthorizationCredentials, HTTPBasic, HTTPBasicCredentials, HTTPBearer
from pydantic import BaseModel, ValidationError

from epcache.api.access import Authenticator, Caller
from epcache.api.job_waiter import JobWatcher
from epcache.api.metrics import Metrics
from epcache.api.recent_hits import HitMemory
from epcache.api.report_writer import ReportWriter
from epcache.app.bundles import Bundler
from epcache.app.devices import require_served, version_for
from epcache.app.fleet import FleetManager
from epcache.app.lifecycle import Lifecycle
from epcache.app.queued_builds import QueuedSubmitter
from epcache.app.service import Service
from epcache.app.snapshots import RecentSnapshots, Snapshots
from epcache.domain.targets import Targets
from epcache.store.index.tokens import INCLUDED, Scope
from epcache.store.namespace.cache import Cache
from epcache.store.namespace.jobs import JobState
from epcache_base.problems import Problem
from epcache_client.protocol.builds import (
    ACTIVE,
    MACHINE_HEADER,
    REPEAT_HEADER,
    TITLE_HEADER,
    AcceptedJob,
    BatchRequest,
    CompileResult,
    Digest,
    Result,
)
from epcache_client.protocol.bundles import BundleRequest, BundleResult, PendingBundle
from epcache_client.protocol.manifest import Actor
from epcache_client.protocol.models import ResolveRequest
from epcache_client.protocol.request_paths import check_paths

_MAX_TITLE_LENGTH = 200
_BEARER = HTTPBearer(auto_error=False, description="Needed once any token has been made.")


class _Sources(BaseModel):
    """What can be read of a request that is not valid, as a newer client's may not be."""

    model: str | None = None
    files: dict[str, Digest] = {}
    folder: dict[str, Digest] = {}
    builds: list["_Sources"] = []


class Subject:
    """A route says what it is asked for as soon as it knows. Nothing is looked up unless the request is refused."""

    def __init__(self, cache: Cache, *, is_device: bool) -> None:
        self._cache = cache
        self._is_device = is_device
        self._digests: Callable[[], set[str]] = set

    def is_request(self, request: BatchRequest | BundleRequest | ResolveRequest) -> None:
        """Note the request."""
        self._digests = lambda: self._cache.digests_of(request)

    def is_model(self, digest: str) -> None:
        """Note the digest of a model that has not been received."""
        self._digests = lambda: {digest}

    def is_bundle(self, key: str) -> None:
        """Note the key of a stored bundle."""
        self._digests = lambda: set(found.layout.folder.values() if (found := self._cache.bundles.get(key)) else ())

    def is_invalid(self, body: object) -> None:
        """Note a JSON body that is not a valid request."""
        with contextlib.suppress(ValidationError):
            whole = _Sources.model_validate(body)
            requests = [ResolveRequest.model_construct(**dict(each)) for each in (whole, *whole.builds)]
            self._digests = lambda: set[str]().union(*map(self._cache.digests_of, requests))
            if self._is_device:
                self._digests = lambda: self._released_digests(whole.model)

    def _released_digests(self, reference: str | None) -> set[str]:
        return version_for(self._cache, reference or "", None, is_device=True).source.digests()

    def add_faults(self, problem: Problem) -> None:
        """Give the request's refusal its `faults`."""
        with contextlib.suppress(Problem):
            self._cache.faults.add_to(problem, self._digests())


class ApiState:
    """What all requests of a serving process share."""

    def __init__(self, service: Service, lifecycle: Lifecycle) -> None:
        self.service = service
        self.lifecycle = lifecycle
        self.submitter = QueuedSubmitter(service, lifecycle.queue)
        self.authenticator = Authenticator(service)
        self.metrics = Metrics(service)
        self.hit_memory = HitMemory(service.store.database)
        self.recent_snapshots = RecentSnapshots()
        self.hashing = CapacityLimiter(2)
        """For the images that are read for their digests. Other requests for them wait without a thread."""
        self.reports = ReportWriter(service)
        self.watcher = JobWatcher(service.store.database)
        if lifecycle.worker:
            lifecycle.worker.on_task_end = self.watcher.wake
        self.hooks = None
        if service.settings.hooks:  # only in a server, so that a worker needs none of the hooks' secrets
            from epcache.hooks.runner import Runner

            self.hooks = Runner(service, self.submitter, lifecycle.draining)

    def wake_hooks(self) -> None:
        """Have the deliveries that were just recorded started at once."""
        if self.hooks:
            self.hooks.wake()


@dataclass(frozen=True)
class Context:
    """One request's view of the server."""

    state: ApiState
    caller: Caller
    cache: Cache
    check_access: Callable[[], object]
    """Raises `unauthorized` if the caller would no longer be let in."""
    is_counted: bool
    subject: Subject
    machine: str | None
    """The id that it has sent."""
    title: str | None

    @property
    def is_device(self) -> bool:
        return self.caller.scope == "device"

    @property
    def fleet(self) -> FleetManager:
        return FleetManager(self.state.submitter, self.cache)

    @property
    def snapshots(self) -> Snapshots:
        state = self.state
        return Snapshots(state.submitter, self.cache, state.recent_snapshots, self.machine, is_device=self.is_device)

    def require_served(self, key: str, form: str = "separate") -> None:
        """Raise `forbidden` if the caller is a device, and no alias leads to this artifact or bundle."""
        if self.is_device:
            require_served(self.cache, key, form)

    def may_miss(self) -> None:
        """Raise `forbidden`, and count the miss, unless the caller may compile."""
        if "compile" not in INCLUDED[self.caller.scope]:
            self.count_refusal()
        self.caller.require("compile")

    def count_refusal(self) -> None:
        """Count a miss for which nothing is built."""
        if self.is_counted:
            self.state.service.usage.add(self.cache.namespace, {"miss": 1})

    @property
    def targets(self) -> Targets:
        return self.state.submitter.targets_of(self.cache)

    def submit(self, request: BatchRequest, received: Mapping[str, Path]) -> list[CompileResult] | AcceptedJob:
        """Return the cached results, or the job that builds them. A miss raises `forbidden` without `compile`."""
        self.subject.is_request(request)
        check_paths(request)
        outcome = self.state.submitter.submit(self.cache, request, received, self.may_miss)
        self.count(outcome)
        return outcome

    def submit_bundle(self, request: BundleRequest, received: Mapping[str, Path]) -> BundleResult | PendingBundle:
        """Return the cached bundle, or the job that builds it. A miss raises `forbidden` without `compile`."""
        self.subject.is_request(request)
        check_paths(request)
        found = self.state.submitter.submit_bundle(self.cache, request, received, self.may_miss, self.title)
        self.count(found)
        return found

    def count(self, outcome: Sequence[Result] | Result | AcceptedJob) -> None:
        """Add a request's builds to the metrics and the namespace's figures."""
        if self.is_counted:
            self.state.submitter.count(self.cache, outcome)

    async def wait_for(self, job: AcceptedJob, request: Request) -> list[CompileResult]:
        """Return a job's results once it has ended, or raise its problem. If the client goes, only the waiting ends."""
        await self._wait(job, request)
        return job.adopt(await run_in_threadpool(self.cache.jobs.get, job.id))

    async def wait_for_bundle(self, pending: PendingBundle, request: Request) -> BundleResult:
        """Return a bundle once its job has ended, or raise the problem that says which models failed."""
        found: BundleResult | PendingBundle = pending
        while isinstance(found, PendingBundle):
            await self._wait(found, request)
            found = await run_in_threadpool(Bundler(self.cache).follow, found.key, found.id)
        return pending.adopt_bundle(found)

    async def wait_for_result(self, job: AcceptedJob, request: Request) -> Result:
        """Return the one artifact or bundle of a job, as the answer to a machine."""
        if isinstance(job, PendingBundle):
            return await self.wait_for_bundle(job, request)
        return (await self.wait_for(job, request))[0].for_version(job.version)

    async def _wait(self, job: AcceptedJob, request: Request) -> None:
        ended, gone = asyncio.ensure_future(self._end_of(job)), asyncio.ensure_future(_disconnection(request))
        try:
            await asyncio.wait([ended, gone], return_when=asyncio.FIRST_COMPLETED)
            if not ended.done():
                raise Problem("incomplete_upload", "The client has gone. The job goes on.")
            ended.result()
        finally:
            ended.cancel()
            gone.cancel()

    async def _end_of(self, job: AcceptedJob) -> None:
        state = JobState(job.status, job.phase)
        while state.status in ACTIVE:
            state = await self.state.watcher.next_state(job.id, state, self.state.lifecycle.must_end_requests)


def is_counted(request: Request) -> bool:
    """Return False if the client only asks again for what an earlier request was counted for."""
    return REPEAT_HEADER not in request.headers


async def secret_of(request: Request) -> str | None:
    """Return the token that a request bears."""
    return await _secret(await _BEARER(request))


async def _disconnection(request: Request) -> None:
    message = await request.receive()
    while message["type"] != "http.disconnect":
        message = await request.receive()


async def _state(request: Request) -> ApiState:
    state: ApiState = request.app.state.api
    return state


async def _secret(bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(_BEARER)]) -> str | None:
    return bearer.credentials if bearer else None


Anyone = Annotated[ApiState, Depends(_state)]
_Secret = Annotated[str | None, Depends(_secret)]


def _title_of(request: Request) -> str | None:
    text = unquote(request.headers.get(TITLE_HEADER, ""))[:_MAX_TITLE_LENGTH]
    return "".join(filter(str.isprintable, text)) or None


def _actor_of(caller: Caller) -> Actor:
    if caller.has_token:
        return Actor(kind="token", name=caller.name, token=caller.name)
    return Actor(kind="address", name=caller.name)


async def _secret_or_password(
    secret: _Secret, login: Annotated[HTTPBasicCredentials | None, Depends(HTTPBasic(auto_error=False))]
) -> str | None:
    return secret or (login.password if login else None) or None


def _with_scope(scope: Scope, read_secret: Callable[..., object] = _secret) -> Callable[..., Context]:
    def context(request: Request, state: Anyone, secret: Annotated[str | None, Depends(read_secret)]) -> Context:
        caller = state.authenticator.admit(request, secret)
        caller.require(scope)
        check_access = functools.partial(state.authenticator.identify, request, secret)
        cache = state.service.cache(caller.namespace, _actor_of(caller))
        request.state.subject = subject = Subject(cache, is_device=caller.scope == "device")
        machine = request.headers.get(MACHINE_HEADER)
        return Context(state, caller, cache, check_access, is_counted(request), subject, machine, _title_of(request))

    return context


def _metrics_namespace(request: Request, state: Anyone, secret: _Secret) -> str | None:
    caller = state.authenticator.admit(request, secret)
    if caller.scope == "metrics" or not caller.has_token:
        return None
    caller.require("read")
    return caller.namespace


Search = Annotated[
    str, Query(max_length=200, pattern=r"^[^\x00]*$", description="Only those in which each of these words occurs.")
]
AsDevice = Annotated[Context, Depends(_with_scope("device"))]
"""A route that takes this must itself keep a device to what its aliases serve."""
AsDeviceWithLogin = Annotated[Context, Depends(_with_scope("device", _secret_or_password))]
"""The token may also be a password, as OCI's clients send it."""
MayRead = Annotated[Context, Depends(_with_scope("read"))]
MayCompile = Annotated[Context, Depends(_with_scope("compile"))]
MayAdminister = Annotated[Context, Depends(_with_scope("admin"))]
AsAgent = Annotated[Context, Depends(_with_scope("agent"))]
MetricsNamespace = Annotated[str | None, Depends(_metrics_namespace)]
"""The one whose metrics the caller may see; None for the totals."""
