"""Routes that say how the server is and what it can do."""

import asyncio

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from epcache.api.context import Anyone, MayAdminister, MayRead, MetricsNamespace
from epcache.app.overview import Overview, overview
from epcache.domain.agents import info_of
from epcache.domain.errors import Outage
from epcache_base.problems import Problem
from epcache_client.protocol.listings import TargetList, VendorInfo, VendorList, WorkerList
from epcache_client.protocol.spec import DEFAULT_TOOLCHAIN
from epcache_client.vendors import VENDORS

router = APIRouter(tags=["status"])

_READY_SECONDS = 2.5


@router.get("/healthz")
async def health() -> dict[str, str]:
    """Answer 200 while the process is up."""
    return {"status": "ok"}


@router.get("/readyz")
async def readiness(state: Anyone) -> dict[str, str]:
    """Answer 200 if the server can take work: it reaches its database and its store."""
    if state.lifecycle.draining.is_set():
        raise Problem("unavailable", "The server is stopping.")
    checks = {"The database": state.service.tokens.are_in_use, "The object store": state.service.store.blobs.ping}
    deadline = asyncio.get_running_loop().time() + _READY_SECONDS
    for name, check in checks.items():
        try:
            async with asyncio.timeout_at(deadline):
                await asyncio.to_thread(check)  # not in the requests' threads, which may all be waiting
        except TimeoutError:
            raise Outage(name) from None
    return {"status": "ready"}


@router.get("/metrics", response_class=PlainTextResponse)
def metrics(state: Anyone, namespace: MetricsNamespace) -> PlainTextResponse:
    """Read the metrics, for Prometheus: the totals with the scope `metrics`, and otherwise the token's namespace's."""
    return PlainTextResponse(state.metrics.render(namespace), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/v1/overview")
def read_overview(server: MayRead) -> Overview:
    """Read the hits, the time saved and the space used, in the caller's namespace."""
    return overview(server.state.service, server.caller.namespace, server.caller.scope)


@router.get("/v1/targets")
def list_targets(server: MayRead, toolchain: str = DEFAULT_TOOLCHAIN) -> TargetList:
    """List what can be built, and why the rest cannot."""
    return server.targets.describe(toolchain)


@router.get("/v1/vendors")
def list_vendors(_: MayRead) -> VendorList:
    """List the providers whose plugins epcache knows, and how an application opens their results."""
    return VendorList(vendors=[VendorInfo.model_validate(each, from_attributes=True) for each in VENDORS.values()])


@router.get("/v1/workers")
def list_workers(server: MayAdminister) -> WorkerList:
    """List the live workers, and the live agents of the caller's namespace."""
    agents = [info_of(each) for each in server.cache.agents.all() if each.is_live]
    return WorkerList(workers=[*server.state.service.fleet.workers(), *agents])
