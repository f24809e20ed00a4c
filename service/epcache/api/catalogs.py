"""Windows ML's model catalogue. It tells results apart by their provider alone, so each target has one of its own."""

from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response
from pydantic import ConfigDict
from pydantic.alias_generators import to_camel

from epcache.api.context import AsDevice, Context
from epcache.api.snapshots import counting_misses
from epcache.domain.snapshots import Selection, Snapshot
from epcache_base.digests import digest_of
from epcache_client.protocol.models import Reference
from epcache_client.protocol.names import split_reference
from epcache_client.protocol.spec import DEFAULT_TOOLCHAIN, BuildSpec, OpenModel, validated

router = APIRouter(prefix="/v1/catalogs", tags=["models"])

_NO_LICENSE = "NOASSERTION"  # SPDX's word, since the schema demands one


class CatalogProvider(OpenModel):
    name: str


class CatalogFile(OpenModel):
    name: str
    uri: str
    sha256: str


class CatalogModel(OpenModel):
    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True)

    id: str
    name: str
    """`NAME:ALIAS`, or `NAME` for `latest`."""
    version: str
    publisher: str
    execution_providers: list[CatalogProvider]
    model_size_bytes: int
    license: str
    license_uri: str
    uri: str
    files: list[CatalogFile]


class WindowsMlCatalog(OpenModel):
    models: list[CatalogModel]


@router.get("/windows-ml")
def read_windows_ml_catalog(
    request: Request,
    response: Response,
    server: AsDevice,
    target: str,
    toolchain: Annotated[str | None, Query(description="By default, each version's own.")] = None,
    model: Annotated[
        list[Reference], Query(max_length=100, description="Only this `NAME:TAG`, which must be built. Repeatable.")
    ] = [],  # noqa: B006
) -> WindowsMlCatalog:
    """List what each alias is built for one target, as a source of Windows ML's model catalogue."""
    server.targets.resolve(validated(BuildSpec, {"target": target, "toolchain": toolchain or DEFAULT_TOOLCHAIN}))
    base = (server.cache.settings.public_url or str(request.base_url)).rstrip("/")
    entries = []
    for reference in dict.fromkeys(model) or server.snapshots.references():
        selection = Selection(*split_reference(reference), target, toolchain)
        with counting_misses(server):
            snapshot = server.snapshots.chosen(selection) if model else server.snapshots.if_built(selection)
        if snapshot:
            entries.append(_entry(server, reference, snapshot, base))
    response.headers["Cache-Control"] = "no-cache"
    return WindowsMlCatalog(models=entries)


def _entry(server: Context, name: str, snapshot: Snapshot, base: str) -> CatalogModel:
    version, commit = server.cache.models.get(snapshot.selection.reference), server.snapshots.note_commit(snapshot)
    uri = f"{base}/hf/{version.name}/resolve/{commit}"
    return CatalogModel(
        id=digest_of([name, commit])[:40],
        name=name,
        version=version.version,
        publisher=version.publisher or server.cache.namespace,
        execution_providers=[CatalogProvider(name=snapshot.result.provider)],
        model_size_bytes=sum(file.size for file in snapshot.files.values()),
        license=version.license or _NO_LICENSE,
        license_uri=version.license_uri or f"{base}/v1/models/{snapshot.selection.reference}",
        uri=uri,
        files=[
            CatalogFile(name=path, uri=f"{uri}/{quote(path)}", sha256=file.etag)
            for path, file in snapshot.files.items()
        ],
    )
