"""Routes that ask for a compile."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field, create_model
from python_multipart.multipart import parse_options_header

from epcache.api.context import Context, MayCompile, MayRead
from epcache.api.hit_route import HitResponse, HitRoute
from epcache.api.request_bodies import BINARY, receive, upload_space
from epcache.api.responses import OCTETS, TAR, accepted_response, download_response, json_response
from epcache.app.bundles import Bundler
from epcache.domain.downloads import tar_download, tar_of
from epcache.uploads.bodies import BareBody, Body, MultipartBody
from epcache.uploads.selection import select_source
from epcache.uploads.spool import Spools, UploadLimits, check_digest
from epcache_base.problems import Problem
from epcache_client.protocol.builds import AcceptedJob, BatchRequest, BatchResult, Build, CompileResult, Digest
from epcache_client.protocol.bundles import (
    BundleRequest,
    BundleResult,
    PendingBundle,
    refuse_name_with_buckets,
    request_for,
)
from epcache_client.protocol.flags import Flag, flags_of, read_flags
from epcache_client.protocol.input_data import INPUT_KINDS
from epcache_client.protocol.request_paths import check_paths
from epcache_client.protocol.spec import BundleOptions, Options, StrictModel, validated

router = APIRouter(tags=["compile"])
json_router = APIRouter(tags=["compile"], route_class=HitRoute)


class Waiting(StrictModel):
    wait: bool = True
    """If false, a miss answers 202 with a job."""


def query_of(name: str, base: type[BaseModel], flags: Iterable[Flag]) -> type[BaseModel]:
    """Return `base` with a field for each flag. A table is a repeatable `NAME=VALUE`."""
    fields: dict[str, Any] = {
        flag.name: (list[str], Field([], description=f"{flag.field.description} Each is `{flag.metavar}`."))
        if flag.is_table
        else (flag.field.annotation, flag.field)
        for flag in flags
    }
    return create_model(name, __base__=base, **fields)


_FLAGS = flags_of(Options)
_OptionQuery: Any = query_of("OptionQuery", Waiting, _FLAGS)


class CompileQuery(_OptionQuery):  # type: ignore[misc]
    model: str | None = None
    """Which file is the model, where the upload has several."""
    samples: str | None = None
    """The path in the upload of an .npz, or of a folder of test data. Empty for generated inputs."""
    calibration: list[str] = []
    """The path in an archive of the real inputs for `quantize`. A form has them in its field `calibration`."""
    share_weights: bool | None = None
    """With `buckets`: whether the graphs have one blob. By default they do, on the targets that can."""
    sha256: Digest | None = None
    """The body's digest; a body that has another is refused."""


_FILES = {"type": "array", "items": BINARY["schema"]}
_FORM_FIELDS = {"model": BINARY["schema"], **dict.fromkeys(["files", *INPUT_KINDS, "reference"], _FILES)}
_FORM = {"type": "object", "properties": _FORM_FIELDS}
_BODY = {OCTETS: BINARY, TAR: BINARY, "application/zip": BINARY, "multipart/form-data": {"schema": _FORM}}
_ACCEPTED: dict[int | str, dict[str, Any]] = {202: {"model": AcceptedJob, "description": "A job has the request."}}
_RESULT_OR_TAR = _ACCEPTED | {200: {"content": {TAR: BINARY}, "description": f"With `Accept: {TAR}`, the files."}}


@router.post(
    "/v1/compile",
    response_model=CompileResult | BundleResult,
    responses=_RESULT_OR_TAR,
    openapi_extra={"requestBody": {"required": True, "content": _BODY}},
)
async def compile_upload(request: Request, query: Annotated[CompileQuery, Query()], server: MayCompile) -> Response:
    """Compile the model in the body: a bare .onnx, a tar or zip with its weight files, or multipart form data.

    With `buckets`, the reply is that of `/v1/bundles`.
    """
    cache = server.cache
    if query.sha256:
        server.subject.is_model(query.sha256)
    options = validated(Options, read_flags(_FLAGS, dict(query)))
    check_paths(options)
    BundleOptions(share_weights=query.share_weights).refuse_for_one_model("this", has_buckets=bool(options.buckets))
    if options.buckets:
        refuse_name_with_buckets(options.name)
    await run_in_threadpool(server.targets.resolve, options)
    async with upload_space(request, cache) as (_, spools):
        parts, digest = await receive(request, _body(request, spools, UploadLimits(cache.settings), query))
        check_digest(query.sha256, digest)
        choices = query.model, query.samples, query.calibration
        source = await run_in_threadpool(select_source, parts, spools, cache.settings, *choices)
        batch = BatchRequest(builds=[source.build(options)])
        wanted = request_for(batch.builds[0], query.share_weights)
        outcome: list[CompileResult] | AcceptedJob | BundleResult
        if isinstance(wanted, BundleRequest):
            outcome = await run_in_threadpool(server.submit_bundle, wanted, source.by_digest())
        else:
            outcome = await _submit(server, batch, source.by_digest())
    try:
        if isinstance(outcome, BundleResult | PendingBundle):
            return await respond_with_bundle(request, server, outcome, query.wait)
        return await _respond_with_one(request, server, batch, outcome, query.wait)
    except Problem as problem:
        if problem.code == "invalid_model" and "urlencoded" in request.headers.get("content-type", ""):
            problem.detail += " If it was sent with curl -d, which drops bytes, use --data-binary."
        raise


@json_router.post("/v1/builds", response_model=CompileResult, responses=_RESULT_OR_TAR)
async def compile_by_digest(
    request: Request, build: Build, query: Annotated[Waiting, Query()], server: MayRead
) -> Response:
    """Compile uploaded files. A hit needs none of them, and only the scope `read`."""
    batch = BatchRequest(builds=[build])
    return await _respond_with_one(request, server, batch, await _submit(server, batch, {}), query.wait)


@json_router.post("/v1/matrix", response_model=BatchResult, responses=_ACCEPTED)
async def compile_matrix(
    request: Request, batch: BatchRequest, query: Annotated[Waiting, Query()], server: MayRead
) -> Response:
    """Compile several builds in one job. If some fail, `matrix_failed` lists them, and the others are cached."""
    outcome = await _submit(server, batch, {})
    if not isinstance(outcome, AcceptedJob):
        return HitResponse(server, BatchResult(results=outcome), outcome)
    if not query.wait:
        return accepted_response(outcome)
    return json_response(BatchResult(results=await server.wait_for(outcome, request)))


async def respond_with_bundle(
    request: Request, server: Context, found: BundleResult | PendingBundle, wait: bool
) -> Response:
    """Answer with the bundle as JSON or as a tar, or without `wait`, with the job that it waits for."""
    if isinstance(found, PendingBundle):
        if not wait:
            return accepted_response(found)
        found = await server.wait_for_bundle(found, request)
    if TAR not in request.headers.get("accept", ""):
        return json_response(found)
    response = await run_in_threadpool(bundle_tar_response, request, server, found)
    response.headers.update({"Epcache-Key": found.key, "Epcache-Cache": found.cache})
    return response


def bundle_tar_response(request: Request, server: Context, bundle: BundleResult, name: str | None = None) -> Response:
    """Answer with a bundle's whole folder."""
    download = tar_of(Bundler(server.cache).downloads(bundle), modified=0)
    return download_response(request, server, download, name or "bundle.tar", TAR)


def _body(request: Request, spools: Spools, limits: UploadLimits, query: CompileQuery) -> Body:
    media_type, parameters = parse_options_header(request.headers.get("content-type"))
    if media_type != b"multipart/form-data":
        return BareBody(spools, limits, expect_model=True)
    if not parameters.get(b"boundary"):
        raise Problem("invalid_request", "The multipart content type has no boundary. Let the client set that header.")
    return MultipartBody(spools, limits, parameters[b"boundary"], hashed=query.sha256 is not None)


async def _submit(
    server: Context, batch: BatchRequest, received: Mapping[str, Path]
) -> list[CompileResult] | AcceptedJob:
    return await run_in_threadpool(server.submit, batch, received)


async def _respond_with_one(
    request: Request, server: Context, batch: BatchRequest, outcome: list[CompileResult] | AcceptedJob, wait: bool
) -> Response:
    if isinstance(outcome, AcceptedJob) and not wait:
        return accepted_response(outcome)
    (result,) = await server.wait_for(outcome, request) if isinstance(outcome, AcceptedJob) else outcome
    if TAR not in request.headers.get("accept", ""):
        return json_response(result) if isinstance(outcome, AcceptedJob) else HitResponse(server, result, outcome)
    manifest = await run_in_threadpool(server.cache.servable, result.key)
    download = tar_download(manifest, result.model, batch.builds[0].embed)
    response = download_response(request, server, download, f"{Path(result.model).stem}.tar", TAR)
    response.headers.update({"Epcache-Key": result.key, "Epcache-Cache": result.cache})
    return response
