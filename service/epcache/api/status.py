"""Routes that say what the server can do."""

from fastapi import APIRouter

from epcache.api.context import Server
from epcache.problems import Problem
from epcache.wire import DEFAULT_TOOLCHAIN, TargetList

router = APIRouter(tags=["status"])


@router.get("/healthz")
async def health() -> dict[str, str]:
    """The process is up."""
    return {"status": "ok"}


@router.get("/readyz")
def readiness(server: Server) -> dict[str, str]:
    """The server can take work."""
    if server.runner.draining.is_set():
        raise Problem("unavailable", "The server is stopping.")
    server.service.jobs.newest(1, None, None)
    return {"status": "ready"}


@router.get("/v1/targets")
def list_targets(server: Server, toolchain: str = DEFAULT_TOOLCHAIN) -> TargetList:
    """What this machine can build, and why it cannot build the rest."""
    return server.service.targets.describe(toolchain)
