"""Routes for sending only the files that the server lacks."""

from typing import Annotated

from fastapi import APIRouter, Path, Request
from fastapi.concurrency import run_in_threadpool

from epcache.api.context import Server
from epcache.api.receiving import BINARY, receive, upload_space
from epcache.api.sending import OCTETS
from epcache.intake.bodies import BareBody
from epcache.intake.spool import Allowance, check_digest
from epcache.problems import Problem
from epcache.wire import Digest, Uploaded

router = APIRouter(prefix="/v1/uploads", tags=["uploads"])
FileDigest = Annotated[Digest, Path(description="The SHA-256 of the file.")]


@router.get("/{sha256}")
@router.head("/{sha256}", operation_id="has_upload")
def find_upload(sha256: FileDigest, server: Server) -> Uploaded:
    """Whether a file is here: 200 or 404. Its bytes are not given back."""
    size = server.service.store.blobs.size(server.service.namespace, sha256)
    if size is None:
        raise Problem("not_found", "No file with this digest is here. PUT it to this address.")
    return Uploaded(sha256=sha256, size=size)


@router.put(
    "/{sha256}", status_code=201, openapi_extra={"requestBody": {"required": True, "content": {OCTETS: BINARY}}}
)
async def upload(sha256: FileDigest, request: Request, server: Server) -> Uploaded:
    """Store a model, a weight file or sample inputs. A file that no build uses is dropped after a day."""
    service = server.service
    async with upload_space(request, service) as (scratch, spools):
        (part,), digest = await receive(request, BareBody(spools, Allowance(service.settings), expect_model=False))
        check_digest(sha256, digest)
        await run_in_threadpool(service.store.put_upload, service.namespace, scratch, digest, part.file.path)
    return Uploaded(sha256=digest, size=part.file.size)
