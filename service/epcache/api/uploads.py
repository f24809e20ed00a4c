"""Routes for sending only the files that the server lacks."""

from typing import Annotated

from fastapi import APIRouter, Path, Request
from fastapi.concurrency import run_in_threadpool

from epcache.api.context import MayCompile
from epcache.api.request_bodies import BINARY, JsonRoute, receive, upload_space
from epcache.api.responses import OCTETS
from epcache.store.index import holds
from epcache.store.namespace.cache import Cache
from epcache.uploads.assembly import assemble
from epcache.uploads.bodies import BareBody
from epcache.uploads.spool import UploadLimits, check_digest
from epcache_base.problems import Problem
from epcache_client.protocol.builds import Digest, Parts, Uploaded

router = APIRouter(prefix="/v1/uploads", tags=["uploads"])
json_router = APIRouter(prefix="/v1/uploads", tags=["uploads"], route_class=JsonRoute)
FileDigest = Annotated[Digest, Path(description="The SHA-256 of the file.")]
FILE_BODY = {"requestBody": {"required": True, "content": {OCTETS: BINARY}}}


@router.get("/{sha256}")
@router.head("/{sha256}", operation_id="has_upload")
def find_upload(sha256: FileDigest, server: MayCompile) -> Uploaded:
    """Ask whether a file is here: 200 or 404. Its bytes are not given back."""
    contents = server.cache.files
    if contents.find_damage(sha256) or (size := contents.size(sha256)) is None:
        raise Problem("not_found", "No file with this digest is here. PUT it to this address.")
    return Uploaded(sha256=sha256, size=size)


@router.put("/{sha256}", status_code=201, openapi_extra=FILE_BODY)
async def upload(sha256: FileDigest, request: Request, server: MayCompile) -> Uploaded:
    """Store a model, a weight file, a file of inputs, or a part of one. What no build uses is dropped after a day."""
    return await store_upload(request, server.cache, sha256, holds.UPLOAD, UploadLimits(server.cache.settings))


@router.post("", status_code=201, openapi_extra=FILE_BODY)
async def upload_unhashed(request: Request, server: MayCompile) -> Uploaded:
    """Store a file and learn its digest. It stays for a day, also if a job on it fails, so that it can be retried."""
    return await store_upload(request, server.cache, None, holds.RETRY, UploadLimits(server.cache.settings))


@json_router.post("/{sha256}", status_code=201)
def join_parts(sha256: FileDigest, parts: Parts, server: MayCompile) -> Uploaded:
    """Make a file of uploaded parts. After a dropped connection, `missing_uploads` lists those still to send."""
    return Uploaded(sha256=sha256, size=assemble(server.cache, sha256, parts.parts))


async def store_upload(
    request: Request, cache: Cache, expected: str | None, owner: str, limits: UploadLimits
) -> Uploaded:
    """Store a request's body, and hold it for `owner`. Raises `digest_mismatch` unless it is what was `expected`."""
    async with upload_space(request, cache) as (scratch, spools):
        (part,), digest = await receive(request, BareBody(spools, limits, expect_model=False))
        check_digest(expected, digest)
        await run_in_threadpool(cache.files.put_upload, scratch.name, digest, part.file.path, owner)
    return Uploaded(sha256=digest, size=part.file.size)
