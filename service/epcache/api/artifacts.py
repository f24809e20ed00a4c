"""Routes for compiled results."""

from pathlib import Path
from typing import Any, Literal

from fastapi import APIRouter, Request, Response

from epcache.api.context import Server
from epcache.api.receiving import BINARY
from epcache.api.sending import OCTETS, TAR, download_response
from epcache.downloads import file_download, tar_download
from epcache.manifest import Manifest
from epcache.wire import DEFAULT_MODEL_NAME, Digest, ModelName

router = APIRouter(prefix="/v1/artifacts/{key}", tags=["artifacts"])


def _download(media_type: str) -> dict[str, Any]:
    responses = {
        200: {"content": {media_type: BINARY}},
        206: {"description": "The part that `Range` asked for."},
        304: {"description": "`If-None-Match` names the current ETag."},
    }
    return {"response_class": Response, "responses": responses}


@router.get("")
def read_manifest(key: Digest, server: Server) -> Manifest:
    """What the artifact was built for, by what, and what was proven."""
    return server.service.manifest(key)


@router.get("/tar", **_download(TAR))
@router.head("/tar", operation_id="measure_tar", **_download(TAR))
def download_tar(
    key: Digest, request: Request, server: Server, name: ModelName = DEFAULT_MODEL_NAME, embed: bool = False
) -> Response:
    """All files of one form, with the model under `name`."""
    download = tar_download(server.service.manifest(key), name, embed)
    return download_response(request, server.service, download, f"{Path(name).stem}.tar", TAR)


@router.get("/{form}/{name}", **_download(OCTETS))
@router.head("/{form}/{name}", operation_id="measure_file", **_download(OCTETS))
def download_file(
    key: Digest, form: Literal["separate", "embedded"], name: str, request: Request, server: Server
) -> Response:
    """One file. The model answers to any name that ends in .onnx. The ETag is the file's SHA-256."""
    download = file_download(server.service.manifest(key), name, form == "embedded")
    return download_response(request, server.service, download, name, OCTETS)
