"""Routes for named models, and for machines that ask what fits them."""

from typing import Annotated, Literal

from fastapi import APIRouter, Body, Path, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import Discriminator, Tag

from epcache.api.artifacts import Redirect, described_download
from epcache.api.compiles import Waiting
from epcache.api.context import AsDevice, Context, MayAdminister, MayCompile, MayRead, Search
from epcache.api.hit_route import HitResponse, ResolveRoute
from epcache.api.request_bodies import JsonRoute
from epcache.api.responses import OCTETS, accepted_response, download_response, json_response
from epcache.app.devices import reference_for, require_source, source_in_bundle, version_for
from epcache.app.fleet import not_built
from epcache.app.grid import Grid, GridReader, GridRequest
from epcache.domain.downloads import blob_download
from epcache.domain.results import for_machine
from epcache_base.problems import Problem
from epcache_client.protocol.builds import CACHED_HEADER, COUNTED_REFUSALS, AcceptedJob, Digest, Resolved, Result
from epcache_client.protocol.bundles import BundleResult, PendingBundle
from epcache_client.protocol.fleet import AliasHistory
from epcache_client.protocol.input_data import check_source
from epcache_client.protocol.models import (
    AliasTarget,
    BundlePublication,
    ModelList,
    ModelVersion,
    Publication,
    ResolveRequest,
)
from epcache_client.protocol.names import split_reference
from epcache_client.protocol.request_paths import check_paths

router = APIRouter(prefix="/v1", tags=["models"])
json_router = APIRouter(prefix="/v1", tags=["models"], route_class=JsonRoute)
resolve_router = APIRouter(prefix="/v1", tags=["models"], route_class=ResolveRoute)
Named = Annotated[str, Path(description="`NAME:VERSION` or `NAME:ALIAS`.")]
AnyPublication = Annotated[
    Annotated[Publication, Tag("(model)")] | Annotated[BundlePublication, Tag("(bundle)")],
    Discriminator(lambda body: "(bundle)" if isinstance(body, dict) and "folder" in body else "(model)"),
    Body(),
]


@resolve_router.post(
    "/resolve",
    response_model=Resolved | BundleResult,
    responses={202: {"model": AcceptedJob | PendingBundle, "description": "A job builds it."}},
)
async def resolve(
    request: Request, wanted: ResolveRequest, query: Annotated[Waiting, Query()], server: AsDevice
) -> Response:
    """Get the best artifact or bundle that a machine can load, or `no_fit` with the reasons. A miss needs `compile`."""
    tried = set()
    while True:
        found = await run_in_threadpool(_resolve, server, wanted)
        if isinstance(found, AcceptedJob) or found.key != request.headers.get(CACHED_HEADER):
            server.count(found)
        if not isinstance(found, AcceptedJob):
            return HitResponse(server, found, [found])
        if not query.wait:
            return accepted_response(found)
        try:
            return json_response(for_machine(await server.wait_for_result(found, request), wanted.machine))
        except Problem as problem:
            if not problem.is_rejection or found.order.builds[0].target in tried:
                raise
            tried.add(found.order.builds[0].target)


def _resolve(server: Context, wanted: ResolveRequest) -> Result | AcceptedJob:
    def on_miss() -> None:
        if server.is_device:
            raise not_built(str(wanted.model))
        if server.caller.scope == "read":
            detail = f"{wanted.model or 'The folder'} is not built for this machine."
            raise Problem("forbidden", f"{detail} That needs a token with the scope 'compile', and yours has 'read'.")

    reference = reference_for(server.cache, wanted.model, server.machine, is_device=server.is_device)
    wanted = wanted.model_copy(update={"model": reference})
    server.subject.is_request(wanted)
    check_paths(wanted)
    try:
        found = server.state.submitter.resolve(server.cache, wanted, on_miss, server.title)
        if server.is_device and isinstance(found, BundleResult) and not server.cache.releases.serves(found.key):
            raise source_in_bundle(str(reference))
    except Problem as problem:
        if problem.code in COUNTED_REFUSALS:
            server.count_refusal()
        raise
    return found


@json_router.post("/grid")
def read_grid(wanted: GridRequest, server: MayRead) -> Grid:
    """Read what a device would get of each version for each target. It builds nothing, and is no use of a result."""
    return GridReader(server.state.submitter, server.cache).read(wanted)


@router.get("/models")
def list_models(
    server: MayRead,
    name: Annotated[str | None, Query(description="Only this model's versions.")] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    after: Annotated[str | None, Query(description="The last `NAME:VERSION` of the page before.")] = None,
    search: Search = "",
    sort: Annotated[Literal["text", "number"], Query(description="With `number`, version 2 comes before 10.")] = "text",
) -> ModelList:
    """List the versions of the named models."""
    return ModelList(models=server.cache.models.page(limit, after, name, search, by_number=sort == "number"))


@router.get("/models/{reference:path}")
def read_model(reference: Named, server: AsDevice) -> ModelVersion:
    """Read the version that a name stands for now."""
    return version_for(server.cache, reference, server.machine, is_device=server.is_device)


@json_router.put("/models/{reference:path}")
def publish_model(reference: Named, publication: AnyPublication, server: MayCompile) -> ModelVersion:
    """Name uploaded files: one model, or with `folder`, a bundle. A version's files never change."""
    name, version = split_reference(reference)
    check_paths(publication)
    check_source(dict(publication), is_version=True)
    with server.cache.sources_of(publication, {}):
        return server.fleet.publish(name, version, publication)


@router.delete("/models/{reference:path}", status_code=204)
def delete_model(reference: Named, server: MayAdminister) -> None:
    """Drop an alias, or a version that no alias points to."""
    server.cache.models.delete(reference)


@json_router.put("/aliases/{reference:path}")
def point_alias(reference: Named, target: AliasTarget, server: MayCompile) -> ModelVersion:
    """Make or move an alias, for all machines or a share. `not_built` lists those that would have no artifact."""
    return server.fleet.point(*split_reference(reference), target)


@router.get("/aliases/{reference:path}")
def read_alias_history(reference: Named, server: MayRead) -> AliasHistory:
    """Read who has moved an alias, and to what."""
    return AliasHistory(moves=server.cache.releases.history(reference))


@router.get("/sources/{sha256}", **described_download(OCTETS))
def download_source(
    sha256: Digest, model: str, request: Request, server: AsDevice, redirect: Redirect = True
) -> Response:
    """Download a file of a named model, at the address that its version gives."""
    if server.is_device:
        require_source(server.cache, model)
    file = next((each for each in server.cache.models.get(model).files if each.sha256 == sha256), None)
    if file is None or server.cache.files.find_damage(sha256):
        raise Problem("not_found", f"{model} has no such file, or has lost it. Push the version again.")
    name = file.name.rpartition("/")[2]
    return download_response(request, server, blob_download(file), name, OCTETS, redirect=redirect)
