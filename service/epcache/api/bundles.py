"""Routes for folders of models."""

import posixpath
from collections.abc import Mapping
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import ValidationError

from epcache.api.artifacts import Page, SaveAs, described_download
from epcache.api.compiles import Waiting, bundle_tar_response, query_of, respond_with_bundle
from epcache.api.context import AsDevice, MayAdminister, MayRead
from epcache.api.request_bodies import BINARY, MAX_JSON_BYTES, receive, upload_space
from epcache.api.responses import OCTETS, TAR, accepted_response, download_response, json_response
from epcache.app.bundles import Bundler
from epcache.uploads.archives import is_archive
from epcache.uploads.bodies import BareBody
from epcache.uploads.selection import unpack_folder
from epcache.uploads.spool import SpooledFile, UploadLimits, check_digest
from epcache_base.problems import Problem, invalid
from epcache_client.protocol.builds import Digest
from epcache_client.protocol.bundles import BundleList, BundleRequest, BundleResult, PendingBundle
from epcache_client.protocol.flags import flags_of, read_flags
from epcache_client.protocol.input_data import INPUT_KINDS
from epcache_client.protocol.spec import BundleOptions, Options, validated

router = APIRouter(prefix="/v1/bundles", tags=["bundles"])

_FLAGS = flags_of(Options, BundleOptions, without=["name"])
_OptionQuery: Any = query_of("BundleOptionQuery", Waiting, _FLAGS)


class CompileBundleQuery(_OptionQuery):  # type: ignore[misc]
    samples: list[str] = []
    """The path in the archive of an .npz, or of a folder of test data. `PATTERN:PATH` is for some models only."""
    calibration: list[str] = []
    """Likewise, or of a tar or zip: the real inputs for `quantize`. They are left out of the bundle."""
    sha256: Digest | None = None
    """The body's digest; a body that has another is refused."""


_BY_DIGEST = {"schema": BundleRequest.model_json_schema()}
_BODY = {TAR: BINARY, "application/zip": BINARY, "application/json": _BY_DIGEST}
_PENDING: dict[int | str, dict[str, Any]] = {202: {"model": PendingBundle, "description": "A job compiles its models."}}
_RESULT_OR_TAR = _PENDING | {200: {"content": {TAR: BINARY}, "description": f"With `Accept: {TAR}`, the files."}}


@router.post(
    "",
    response_model=BundleResult,
    responses=_RESULT_OR_TAR,
    openapi_extra={"requestBody": {"required": True, "content": _BODY}},
)
async def compile_bundle(request: Request, query: Annotated[CompileBundleQuery, Query()], server: MayRead) -> Response:
    """Compile every model of a folder: a tar or zip with its options in the query, or JSON that names uploaded files.

    If some fail, `bundle_failed` lists them, and the others are cached. A hit by JSON needs only the scope `read`.
    """
    cache, given = server.cache, read_flags(_FLAGS, query.model_dump(exclude_unset=True))
    if int(request.headers.get("content-length", MAX_JSON_BYTES + 1)) > MAX_JSON_BYTES:
        server.caller.require("compile")  # only a hit by JSON needs less, and JSON is never this long
    if given:  # before the body is read
        options = {name: value for name, value in given.items() if name in Options.model_fields}
        await run_in_threadpool(server.targets.resolve, validated(Options, options))
    async with upload_space(request, cache) as (_, spools):
        (part,), digest = await receive(request, BareBody(spools, UploadLimits(cache.settings), expect_model=False))
        check_digest(query.sha256, digest)
        if is_archive(part.file.head):
            server.caller.require("compile")
            omit = validated(BundleOptions, {"omit": given.get("omit", [])}).omit
            places = {kind: getattr(query, kind) for kind in INPUT_KINDS}
            folder = await run_in_threadpool(unpack_folder, part.file, spools, cache.settings, places, omit)
            wanted, received = validated(BundleRequest, given | folder.fields()), folder.by_digest()
        else:
            in_query = given or query.samples or query.calibration
            wanted, received = await run_in_threadpool(_by_digest, part.file, in_query), {}
        found = await run_in_threadpool(server.submit_bundle, wanted, received)
    return await respond_with_bundle(request, server, found, query.wait)


@router.get("")
def list_bundles(server: MayRead, page: Page) -> BundleList:
    """List the bundles of the caller's namespace."""
    return BundleList(bundles=Bundler(server.cache.for_looking()).page(page))


@router.get("/{key}", response_model=BundleResult, responses=_PENDING)
def read_bundle(
    key: Digest,
    server: MayRead,
    job: Annotated[str | None, Query(description="Answer as this job left it, or with this job's problem.")] = None,
) -> Response:
    """Read a bundle, with the files that it has now."""
    server.subject.is_bundle(key)
    found = Bundler(server.cache.for_looking()).follow(key, job)
    response = accepted_response(found) if isinstance(found, PendingBundle) else json_response(found)
    response.headers["Cache-Control"] = "no-cache"
    return response


@router.delete("/{key}", status_code=204)
def delete_bundle(key: Digest, server: MayAdminister) -> None:
    """Drop a bundle with its artifacts, except those that are pinned or part of another."""
    server.cache.bundles.delete(key)


@router.put("/{key}/pin", status_code=204)
def pin_bundle(key: Digest, server: MayAdminister) -> None:
    """Keep a bundle and all its artifacts from eviction and deletion."""
    server.cache.bundles.pin(key, True)


@router.delete("/{key}/pin", status_code=204)
def unpin_bundle(key: Digest, server: MayAdminister) -> None:
    """Let a bundle be evicted again."""
    server.cache.bundles.pin(key, False)


@router.post("/{key}/check", status_code=204)
def check_bundle(key: Digest, server: AsDevice) -> None:
    """Hash the stored files again, after a download had the wrong digest. Damage is 404, and a disproof 410."""
    server.require_served(key)
    Bundler(server.cache).get(key, rehash=True)


@router.get("/{key}/tar", **described_download(TAR))
@router.head("/{key}/tar", operation_id="measure_bundle_tar", **described_download(TAR))
def download_bundle_tar(key: Digest, request: Request, server: AsDevice, save_as: SaveAs = None) -> Response:
    """Download the whole folder."""
    server.require_served(key)
    return bundle_tar_response(request, server, Bundler(server.cache).get(key), save_as)


@router.get("/{key}/files/{path:path}", **described_download(OCTETS))
@router.head("/{key}/files/{path:path}", operation_id="measure_bundle_file", **described_download(OCTETS))
def download_bundle_file(
    key: Digest,
    path: str,
    request: Request,
    server: AsDevice,
    redirect: Annotated[bool, Query(description="If false, the bytes never come from the object store.")] = True,
) -> Response:
    """Download one file of the folder. The ETag is the file's SHA-256."""
    server.require_served(key)
    download = Bundler(server.cache).download(key, path)
    return download_response(request, server, download, posixpath.basename(path), OCTETS, redirect=redirect)


def _by_digest(body: SpooledFile, in_query: Mapping[str, Any] | list[str]) -> BundleRequest:
    """Read a body that is no archive as JSON, whatever content type curl gave it."""
    if body.size > MAX_JSON_BYTES or not body.head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
        detail = f"The body is not a tar or zip of a folder, nor at most {MAX_JSON_BYTES:,} bytes of JSON."
        raise Problem("invalid_request", f"{detail} One model goes to /v1/compile.")
    if in_query:
        raise Problem("invalid_request", "With a JSON body, the options belong in it, and not in the query.")
    try:
        return BundleRequest.model_validate_json(body.path.read_text("utf-8-sig", "replace"))
    except ValidationError as error:
        raise invalid(error.errors()) from None
