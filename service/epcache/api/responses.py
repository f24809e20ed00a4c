"""Send an answer, or a download whole or in part."""

import logging
import re
from urllib.parse import quote

from fastapi import Request, Response
from fastapi.concurrency import contextmanager_in_threadpool, run_in_threadpool
from fastapi.responses import RedirectResponse
from starlette.types import Receive, Scope, Send

from epcache.api.connections import Connection
from epcache.api.context import Context
from epcache.api.errors import respond
from epcache.domain.downloads import Download
from epcache.store.blobs.blob_store import FileSpan
from epcache.store.namespace.reader import presigned_address, read_to_send
from epcache_base.problems import Problem
from epcache_client.protocol.builds import AcceptedJob
from epcache_client.protocol.manifest import Manifest
from epcache_client.protocol.spec import OpenModel

TAR = "application/x-tar"
OCTETS = "application/octet-stream"

# Several ranges, or a malformed one, get the whole file, as RFC 9110 allows.
_ONE_RANGE = re.compile(r"bytes=(?:(\d{1,19})-(\d{0,19})|-(\d{1,19}))", re.ASCII)


def download_response(
    request: Request, server: Context, download: Download, name: str, media_type: str, *, redirect: bool = True
) -> Response:
    """Return a download as the file `name`, or the range, the 304 or the `redirect` that the request calls for."""
    size, etag = download.size, f'"{download.etag}"'
    # A key's files can be disproved and replaced, so a proxy must ask each time.
    validation = {"ETag": etag, "Cache-Control": "no-cache"}
    headers = {
        **validation,
        "Accept-Ranges": "bytes",
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(name, safe='')}",
        "X-Content-Type-Options": "nosniff",
    }
    start, end, status = 0, size, 200
    if request.method != "POST":
        known = [tag.strip().removeprefix("W/") for tag in request.headers.get("if-none-match", "").split(",")]
        if etag in known or "*" in known:
            return Response(status_code=304, headers=validation)
        wanted = _ONE_RANGE.fullmatch(request.headers.get("range", ""))
        if wanted and request.headers.get("if-range", etag) == etag:
            first, last, suffix = wanted.groups()
            start = max(size - int(suffix), 0) if suffix else int(first)
            end, status = min(int(last) + 1, size) if last else size, 206
            if start >= end:
                problem = Problem("bad_range", f"The range is outside the file's {size:,} bytes.")
                return respond(problem, {"Content-Range": f"bytes */{size}"})
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
    headers["Content-Length"] = str(end - start)
    head = Response(None, status, headers, media_type)
    if request.method == "HEAD":
        return head
    if redirect and request.method == "GET" and (address := presigned_address(server.cache, download)):
        return RedirectResponse(address, headers={"Cache-Control": "no-store"})
    return _BlobResponse(server, download, range(start, end), head)


def mark_if_outdated(response: Response, manifest: Manifest) -> Response:
    """Add the header that marks a download of an earlier pipeline's result."""
    if manifest.predates_checks:
        response.headers["Epcache-Predates-Checks"] = "true"
    return response


def accepted_response(job: AcceptedJob) -> Response:
    """Return the 202 for a job."""
    return Response(json_text(job), 202, {"Location": job.url}, "application/json")


def json_response(body: OpenModel) -> Response:
    """Return `body` as JSON."""
    return Response(json_text(body), media_type="application/json")


def json_text(body: OpenModel) -> str:
    """Return JSON that ends with a newline, for a terminal."""
    return body.model_dump_json() + "\n"


class _BlobResponse(Response):
    """Keeps the blobs open for exactly as long as they are being sent."""

    def __init__(self, server: Context, download: Download, part: range, head: Response) -> None:
        super().__init__(None, head.status_code, head.headers)
        self._reading = read_to_send(server.cache, download, part)
        self._served = server.state.metrics.served.labels(server.caller.namespace)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection: Connection = scope["state"]["connection"]
        async with contextmanager_in_threadpool(self._reading) as chunks:
            # Read before the headers go, so that an early fault gets a proper answer.
            chunk = await run_in_threadpool(next, chunks, None)
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            try:
                while connection.is_open() and chunk is not None:
                    if isinstance(chunk, FileSpan):
                        self._served.inc(await connection.send_file(chunk))
                    else:
                        self._served.inc(len(chunk))
                        await send({"type": "http.response.body", "body": chunk, "more_body": True})
                    chunk = await run_in_threadpool(next, chunks, None)
            except Problem as problem:
                # The server then cuts the connection, short of the length that was promised.
                logging.getLogger("epcache").error("The download was cut off: %s", problem.detail)
            else:
                await send({"type": "http.response.body"})
