"""Refuse a new request whose paths are unsafe on Windows.

The wire types cannot, since they also read the jobs and the versions that a release stored with such paths.
"""

from pydantic import BaseModel

from epcache_base.paths import relative_path, require_portable
from epcache_client.protocol.builds import BatchRequest, Build, Source
from epcache_client.protocol.bundles import FolderSource
from epcache_client.protocol.layout import INDEX_FILE, SOURCE_NAME, split_scope, without
from epcache_client.protocol.models import Publication, ResolveRequest
from epcache_client.protocol.spec import DeliveryOptions


def check_paths(request: BaseModel) -> None:
    """Raise `unsafe_path` unless every system can hold the files that `request` names, and its result."""
    if isinstance(request, BatchRequest):
        for build in request.builds:
            check_paths(build)
    if isinstance(request, DeliveryOptions) and request.name:
        relative_path(request.name)
    if isinstance(request, Source | ResolveRequest):
        # A version's source is saved for a machine that no artifact fits.
        require_portable([SOURCE_NAME, *request.files] if isinstance(request, Publication) else request.files)
    if isinstance(request, Source):
        require_portable(request.samples)
        require_portable(request.calibration)
    if isinstance(request, Build) and request.reference:
        require_portable(request.reference.files)
    if isinstance(request, FolderSource | ResolveRequest):
        require_portable([INDEX_FILE, *without(request.folder, request.omit)])
        for name in (*request.calibration, *(request.samples if isinstance(request, FolderSource) else ())):
            relative_path(split_scope(name)[1])
