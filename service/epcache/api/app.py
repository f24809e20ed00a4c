"""The application, put together."""

from importlib import metadata

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline

from epcache.api import artifacts, compiles, errors, jobs, status, uploads
from epcache.api.context import Context
from epcache.api.guard import OriginGuard


def create_app(context: Context) -> FastAPI:
    app = FastAPIOffline(
        title="epcache",
        version=metadata.version("epcache"),
        description="Compiles ONNX models into proven, cached EPContext models.",
        redoc_url=None,
        responses=errors.DOCUMENTED,
        generate_unique_id_function=lambda route: route.name,
        # Swagger UI would otherwise send the specification's address to its own validator.
        swagger_ui_parameters={"validatorUrl": None},
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.context = context
    for router in (compiles.router, compiles.json_router, uploads.router, jobs.router, artifacts.router, status.router):
        app.include_router(router)
    errors.install(app)
    app.add_middleware(OriginGuard, context.service.settings)
    return app
