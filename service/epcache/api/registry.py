"""The pull side of OCI's distribution protocol. A tag is `TAG--TARGET`, and with `--image` after it, an image."""

import functools
import re
from typing import Annotated
from urllib.parse import urlencode

from anyio import to_thread
from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse

from epcache.api.context import AsDeviceWithLogin, Context
from epcache.api.snapshots import file_response, find_snapshot
from epcache.app.snapshots import UnhashedError
from epcache.domain import oci
from epcache.domain.snapshots import SEPARATOR, Snapshot, SnapshotForm
from epcache_base.problems import Problem
from epcache_client.protocol.names import split_reference

router = APIRouter(prefix="/v2", include_in_schema=False)

_IMAGE = f"{SEPARATOR}image"
_MAX_TAG = 128


@router.api_route("/", methods=["GET", "HEAD"])
def check_login(_: AsDeviceWithLogin) -> Response:
    """Say that this is a registry, or ask for a login."""
    return JSONResponse({}, headers={"Docker-Distribution-API-Version": "registry/2.0"})


@router.api_route("/{repository:path}/manifests/{reference}", methods=["GET", "HEAD"])
async def read_manifest(repository: str, reference: str, request: Request, server: AsDeviceWithLogin) -> Response:
    """Send the manifest of a tag, or one by its digest."""
    name = await run_in_threadpool(_name_of, server, repository)
    if ":" in reference:
        _, content = await run_in_threadpool(server.snapshots.by_digest, name, _sha256_in(reference))
    else:
        snapshot = await run_in_threadpool(find_snapshot, server, name, reference.removesuffix(_IMAGE))
        content = await _top_of(server, snapshot, "image" if reference.endswith(_IMAGE) else "files")
    if content.media_type not in (oci.MANIFEST, oci.INDEX):
        raise Problem("not_found", f"{reference} is a blob, and no manifest.")
    return await run_in_threadpool(_send, request, server, content, None)


@router.api_route("/{repository:path}/blobs/{digest}", methods=["GET", "HEAD"])
def read_blob(repository: str, digest: str, request: Request, server: AsDeviceWithLogin) -> Response:
    """Send a layer or a configuration."""
    snapshot, content = server.snapshots.by_digest(_name_of(server, repository), _sha256_in(digest))
    return _send(request, server, content, snapshot if content.has_first_model else None)


@router.get("/{repository:path}/tags/list")
def list_tags(
    repository: str, server: AsDeviceWithLogin, n: Annotated[int | None, Query(ge=0)] = None, last: str = ""
) -> Response:
    """List what the model's aliases are built for. A version's own tags are pulled in the same way."""
    snapshots, name = server.snapshots, _name_of(server, repository)
    aliases = [split_reference(each)[1] for each in snapshots.references(name)]
    built = (
        each.revision + form for alias in aliases for each in snapshots.built(name, alias) for form in ("", _IMAGE)
    )
    tags = sorted(tag for tag in built if tag > last and len(tag) <= _MAX_TAG)
    more = {"Link": f'<?{urlencode({"n": n, "last": tags[n - 1]})}>; rel="next"'} if n and tags[n:] else {}
    return JSONResponse({"name": repository, "tags": tags[:n]}, headers=more)


def _name_of(server: Context, repository: str) -> str:
    """Return the model's name. A repository's has no capitals, so it also stands for the one name that differs so."""
    split_reference(f"{repository}:tag")
    names = server.cache.models.names(like=repository)
    return names[0] if len(names) == 1 else repository


def _sha256_in(digest: str) -> str:
    if not re.fullmatch("sha256:[0-9a-f]{64}", digest):
        raise Problem("not_found", f"{digest!r} is not sha256: with 64 hexadecimal digits.")
    return digest.removeprefix("sha256:")


async def _top_of(server: Context, snapshot: Snapshot, form: SnapshotForm) -> oci.Content:
    layout = functools.partial(server.snapshots.layout, snapshot, form)
    try:
        return (await run_in_threadpool(layout, may_hash=False)).top
    except UnhashedError:
        return (await to_thread.run_sync(functools.partial(layout, may_hash=True), limiter=server.state.hashing)).top


def _send(request: Request, server: Context, content: oci.Content, hit: Snapshot | None) -> Response:
    response = file_response(request, server, content.download, content.download.etag, hit, content.media_type)
    response.headers["Docker-Content-Digest"] = f"sha256:{content.download.etag}"
    return response
