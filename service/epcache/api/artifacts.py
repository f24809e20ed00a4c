"""Routes for compiled results."""

from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Query, Request, Response

from epcache.api.context import AsDevice, MayAdminister, MayRead, Search
from epcache.api.request_bodies import BINARY
from epcache.api.responses import OCTETS, TAR, download_response, mark_if_outdated
from epcache.domain.downloads import Form, form_download, tar_download
from epcache.store.index.pages import CURSOR_PATTERN, PageQuery
from epcache_base.paths import relative_path
from epcache_client.protocol.builds import Digest
from epcache_client.protocol.listings import ArtifactList
from epcache_client.protocol.manifest import DisproofHistory, Manifest
from epcache_client.protocol.models import Reference
from epcache_client.protocol.spec import DEFAULT_MODEL_NAME, ModelName

router = APIRouter(prefix="/v1/artifacts", tags=["artifacts"])

Redirect = Annotated[bool, Query(description="If false, the bytes never come from the object store.")]
SaveAs = Annotated[
    str | None,
    Query(max_length=240, pattern=r"^[^/\\\x00-\x1f]+$", description="The name that a browser saves it under."),
]


def described_download(media_type: str) -> dict[str, Any]:
    """Return the arguments that describe a download's route to OpenAPI."""
    responses = {
        200: {"content": {media_type: BINARY}},
        206: {"description": "The part that `Range` asked for."},
        307: {"description": "The file is at a presigned address of the object store."},
        304: {"description": "`If-None-Match` names the current ETag."},
    }
    return {"response_class": Response, "responses": responses}


async def _page_query(
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    after: Annotated[Digest | None, Query(description="The last key of the page before.")] = None,
    search: Search = "",
    sort: Annotated[Literal["key", "used"], Query(description="With `used`, the last used comes first.")] = "key",
    cursor: Annotated[
        str | None, Query(pattern=CURSOR_PATTERN, description="In place of `after`, the last row's `cursor`.")
    ] = None,
) -> PageQuery:
    return PageQuery(limit, after or "", cursor or "", search, sort == "used")


Page = Annotated[PageQuery, Depends(_page_query)]


@router.get("")
def list_artifacts(
    server: MayRead,
    page: Page,
    model: Annotated[
        list[Reference], Query(max_length=100, description="Only those of this `NAME:TAG`. Repeatable.")
    ] = [],  # noqa: B006
) -> ArtifactList:
    """List the artifacts of the caller's namespace."""
    return ArtifactList(artifacts=server.cache.summaries(page, map(server.cache.models.get, model)))


@router.delete("/{key}", status_code=204)
def delete_artifact(key: Digest, server: MayAdminister) -> None:
    """Drop an artifact, its source, and the bundles that it is part of. Downloads that are running complete."""
    server.cache.bundles.delete_artifact(key)


@router.put("/{key}/pin", status_code=204)
def pin_artifact(key: Digest, server: MayAdminister) -> None:
    """Keep an artifact from eviction and deletion."""
    server.cache.artifacts.pin(key, True)


@router.delete("/{key}/pin", status_code=204)
def unpin_artifact(key: Digest, server: MayAdminister) -> None:
    """Let an artifact be evicted again."""
    server.cache.artifacts.pin(key, False)


@router.post("/{key}/check", status_code=204)
def check_artifact(key: Digest, server: AsDevice) -> None:
    """Hash the stored files again, after a download had the wrong digest. Damage is 404, and a disproof 410."""
    server.require_served(key)
    server.cache.servable(key, rehash=True)


@router.get("/{key}/copy", status_code=204)
def check_copy(
    key: Digest,
    sha256: Annotated[list[Digest], Query(min_length=1, description="The digest of each file of the copy.")],
    response: Response,
    server: AsDevice,
) -> None:
    """Ask whether a copy was shown to be wrong, which is 410. It holds after a repair, an eviction or a deletion."""
    response.headers["Cache-Control"] = "no-store"
    server.cache.check_copy(key, sha256)


@router.get("/{key}/disproofs")
def read_disproofs(key: Digest, response: Response, server: MayRead) -> DisproofHistory:
    """Read who has disproved and reinstated a key, and when. It holds after an eviction or a deletion."""
    response.headers["Cache-Control"] = "no-cache"
    return server.cache.disproofs.history(key)


@router.post("/{key}/reinstate")
def reinstate_artifact(
    key: Digest,
    server: MayAdminister,
    every: Annotated[bool, Query(description="Undo the disproofs of the key's earlier builds too.")] = False,
) -> DisproofHistory:
    """Undo the disproofs of the key's latest build that has any, so that its files are served and trusted again."""
    history = server.cache.disproofs.reinstate(key, server.cache.actor, every=every)
    server.state.wake_hooks()
    return history


@router.get("/{key}")
def read_manifest(key: Digest, response: Response, server: MayRead) -> Manifest:
    """Read what the artifact was built for, by what, and what was proven or disproved."""
    response.headers["Cache-Control"] = "no-cache"
    return server.cache.describe(key)


@router.get("/{key}/tar", **described_download(TAR))
@router.head("/{key}/tar", operation_id="measure_tar", **described_download(TAR))
def download_tar(
    key: Digest,
    request: Request,
    server: AsDevice,
    name: ModelName = DEFAULT_MODEL_NAME,
    embed: bool = False,
    save_as: SaveAs = None,
) -> Response:
    """Download all files of one form, with the model under `name`."""
    relative_path(name)
    server.require_served(key)
    manifest = server.cache.servable(key)
    download = tar_download(manifest, name, embed)
    response = download_response(request, server, download, save_as or f"{Path(name).stem}.tar", TAR)
    return mark_if_outdated(response, manifest)


@router.get("/{key}/{form}/{name}", **described_download(OCTETS))
@router.head("/{key}/{form}/{name}", operation_id="measure_file", **described_download(OCTETS))
def download_file(
    key: Digest,
    form: Form,
    name: str,
    request: Request,
    server: AsDevice,
    redirect: Redirect = True,
) -> Response:
    """Download one file. The model answers to any name that ends in .onnx. The ETag is the file's SHA-256."""
    server.require_served(key, form)
    manifest = server.cache.servable(key)
    download = form_download(manifest, form, name)
    return mark_if_outdated(download_response(request, server, download, name, OCTETS, redirect=redirect), manifest)
