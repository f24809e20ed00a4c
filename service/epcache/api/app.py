"""The application, put together."""

from importlib import metadata

from fastapi_offline import FastAPIOffline
from starlette.types import ASGIApp

from epcache.api import (
    agents,
    artifacts,
    bundles,
    catalogs,
    chunks,
    compiles,
    errors,
    fleet,
    hooks,
    hub,
    jobs,
    models,
    pages,
    registry,
    status,
    uploads,
)
from epcache.api.context import ApiState
from epcache.api.request_log import RequestLog
from epcache.app.chunk_indexes import Describer
from epcache.app.lifecycle import Lifecycle
from epcache.app.service import Service


def create_app(service: Service, lifecycle: Lifecycle) -> ASGIApp:
    """Return the HTTP application of a serving process."""
    app = FastAPIOffline(
        title="epcache",
        version=metadata.version("epcache"),
        description="Compiles ONNX models into proven, cached EPContext models.",
        docs_url=None,
        redoc_url=None,
        static_url=f"/{pages.STATIC_FOLDER}",
        responses=errors.DOCUMENTED,
        generate_unique_id_function=lambda route: route.name,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.api = ApiState(service, lifecycle)
    app.state.describer = Describer(lifecycle.draining)
    submitting = (compiles.router, compiles.json_router, bundles.router, uploads.router, uploads.json_router)
    naming = (models.router, models.json_router, hooks.router, hooks.json_router, fleet.router, fleet.json_router)
    for_agents = (agents.router, agents.json_router)
    downloading = (artifacts.router, chunks.router, chunks.json_router, hub.router, registry.router, catalogs.router)
    # Routes are tried in this order, so those that every machine calls come first.
    for router in (
        models.resolve_router,
        fleet.report_router,
        *submitting,
        *naming,
        *for_agents,
        jobs.router,
        *downloading,
        status.router,
        pages.router,
    ):
        app.include_router(router)
    errors.install(app)
    return RequestLog(app)
