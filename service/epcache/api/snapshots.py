"""What the routes of other tools' protocols share: how they count, and how they send a file."""

import contextlib
import posixpath
from collections.abc import Iterator

from fastapi import Request, Response

from epcache.api.context import Context
from epcache.api.responses import OCTETS, download_response
from epcache.domain.downloads import Download
from epcache.domain.snapshots import Snapshot
from epcache_base.problems import Problem


@contextlib.contextmanager
def counting_misses(server: Context) -> Iterator[None]:
    """Count a request for what is not built."""
    try:
        yield
    except Problem as problem:
        if problem.code == "not_built":
            server.count_refusal()
        raise


def find_snapshot(server: Context, name: str, revision: str) -> Snapshot:
    """Return the snapshot of `TAG--TARGET` or of a commit, or count the miss and raise it."""
    with counting_misses(server):
        return server.snapshots.by_revision(name, revision)


def file_response(
    request: Request, server: Context, file: Download, path: str, hit: Snapshot | None, media_type: str = OCTETS
) -> Response:
    """Send one file. If it is the one that stands for the snapshot `hit`, count that, unless it is resumed."""
    response = download_response(request, server, file, posixpath.basename(path), media_type)
    is_from_start = request.headers.get("range", "bytes=0-").startswith("bytes=0-")
    if hit and request.method == "GET" and is_from_start and response.status_code in (200, 206, 307):
        server.count(hit.result)
    return response
