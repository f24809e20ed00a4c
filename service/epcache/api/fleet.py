"""Routes for machines' reports, for what they show, and for building what the machines need."""

from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response
from pydantic import ValidationError

from epcache.api.access import Caller
from epcache.api.context import ApiState, AsDevice, MayCompile, MayRead
from epcache.api.hit_route import recent_caller
from epcache.api.models import Named
from epcache.api.request_bodies import Handler, JsonRoute
from epcache.store.index.tokens import INCLUDED
from epcache.store.namespace.reports import Received
from epcache_base.problems import Problem
from epcache_client.protocol.fleet import MAX_REPORT_BYTES, CoverageList, FleetStatus, MachineReport, ModelSettings
from epcache_client.protocol.names import split_reference


class _ReportRoute(JsonRoute):
    """Takes a valid report without FastAPI's slower steps. Any refusal is left to the handler."""

    async def answer(self, request: Request, body: bytes, handler: Handler) -> Response:
        """Store the report, or raise `too_large`."""
        if len(body) > MAX_REPORT_BYTES:
            raise Problem("too_large", f"A report has at most {MAX_REPORT_BYTES:,} bytes.")
        state: ApiState = request.app.state.api
        caller = await recent_caller(request, state, await state.hit_memory.current())
        try:
            report = MachineReport.model_validate_json(body)
        except ValidationError:
            report = None
        if not (report and caller and "device" in INCLUDED[caller.scope]):
            return await super().answer(request, body, handler)
        state.authenticator.note_request(caller)
        return await _store(state, caller, report)


router = APIRouter(prefix="/v1", tags=["fleet"])
json_router = APIRouter(prefix="/v1", tags=["fleet"], route_class=JsonRoute)
report_router = APIRouter(prefix="/v1", tags=["fleet"], route_class=_ReportRoute)
_Model = Annotated[str, Path(description="A model's name.")]


@report_router.post("/reports", status_code=204)
async def send_report(report: MachineReport, server: AsDevice) -> Response:
    """Say how a named model has started on a machine. It takes the place of that machine's last report."""
    return await _store(server.state, server.caller, report)


@router.get("/fleet")
def read_fleet(
    server: MayRead, model: Annotated[str | None, Query(description="Only this model.")] = None
) -> FleetStatus:
    """Read who runs which version, who has fallen back and why, who has no artifact, and how the rollouts stand."""
    return server.fleet.status(model)


@router.post("/fleet/builds/{reference:path}")
def build_for_fleet(reference: Named, server: MayCompile) -> CoverageList:
    """Start the builds of a version that the kinds of machine seen so far still lack."""
    return CoverageList(kinds=server.fleet.build(reference))


@router.get("/fleet/settings/{name:path}")
def read_model_settings(name: _Model, server: MayRead) -> ModelSettings:
    """Read a model's settings."""
    return server.cache.machines.settings(server.cache.models.get(split_reference(name)[0]).name)


@json_router.put("/fleet/settings/{name:path}")
def configure_model(name: _Model, settings: ModelSettings, server: MayCompile) -> ModelSettings:
    """Replace a model's settings."""
    return server.fleet.configure(name, settings)


async def _store(state: ApiState, caller: Caller, report: MachineReport) -> Response:
    await state.reports.add(Received.of(report, caller.namespace, may_compile="compile" in INCLUDED[caller.scope]))
    return Response(status_code=204)
