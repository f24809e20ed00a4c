"""Routes for downloading only the parts of a file that a client lacks."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.concurrency import contextmanager_in_threadpool, run_in_threadpool
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from epcache.api.artifacts import Redirect
from epcache.api.context import AsDevice, Context
from epcache.api.request_bodies import BINARY, JsonRoute
from epcache.api.responses import OCTETS, json_response
from epcache.api.uploads import FileDigest
from epcache.app.chunk_indexes import Describer
from epcache.app.devices import require_address
from epcache.domain.downloads import Download, StoredPiece
from epcache.store.namespace.reader import file_at, open_ranges, presigned_address
from epcache_base.problems import Problem
from epcache_client.protocol.chunks import RangeRequest, StoreAddress

router = APIRouter(prefix="/v1/chunks", tags=["chunks"])
json_router = APIRouter(prefix="/v1/chunks", tags=["chunks"], route_class=JsonRoute)

_WAIT_SECONDS = 10
_BYTES: dict[int | str, dict[str, Any]] = {200: {"content": {OCTETS: BINARY}}}
_BYTES_OR_PENDING = _BYTES | {202: {"description": "It is still being made. Ask again."}}


def _file(
    sha256: FileDigest,
    url: Annotated[str, Query(max_length=8192, description="The file's `url`, as a result or a version gives it.")],
    server: AsDevice,
) -> StoredPiece:
    if server.is_device:
        require_address(server.cache, url)
    (piece,) = file_at(server.cache, url, sha256).pieces
    if isinstance(piece, bytes):
        raise Problem("not_found", "This file is not stored. Download it whole.")
    return piece


_File = Annotated[StoredPiece, Depends(_file)]


@router.get("/{sha256}/sample", response_class=Response, responses=_BYTES_OR_PENDING)
async def read_sample(request: Request, file: _File, server: AsDevice) -> Response:
    """Read a sample of a file, which tells whether another file shares enough with it to be worth the index."""
    describer: Describer = request.app.state.describer
    return _description(await _result_of(describer.sample(server.cache, file)))


@router.get("/{sha256}/index", response_class=Response, responses=_BYTES_OR_PENDING)
async def read_index(request: Request, file: _File, server: AsDevice) -> Response:
    """Read the list of a file's content-defined chunks. The first request has it made."""
    describer: Describer = request.app.state.describer
    stored = await _result_of(describer.stored_index(server.cache, file))
    return _description(stored or await _result_of(describer.new_index(server.cache, file)))


@json_router.post("/{sha256}/ranges", response_model=StoreAddress, responses=_BYTES)
def read_ranges(wanted: RangeRequest, file: _File, server: AsDevice, redirect: Redirect = True) -> Response:
    """Download ranges of a file, one after the other; or learn the address in the object store that has them."""
    edges = [edge for pair in wanted.ranges for edge in pair]
    if any(start >= end for start, end in wanted.ranges) or edges != sorted(edges):
        raise Problem("invalid_request", "Each range is [START, END], with END past START. They must ascend.")
    if edges[-1] > len(file):
        raise Problem("bad_range", f"A range is outside the file's {len(file):,} bytes.")
    for digest in file.digests():
        if fault := server.cache.files.find_damage(digest):
            raise Problem("not_found", f"A stored file {fault}. Ask for the model again.")
    if redirect and (address := presigned_address(server.cache, Download([file], file.sha256))):
        return json_response(StoreAddress(url=address))
    return _RangesResponse(server, file, [range(start, end) for start, end in wanted.ranges])


async def _result_of(work: Future[bytes | None]) -> bytes | None:
    """Return what shared work gives, or None if it takes long. It goes on either way."""
    if work.done():
        return work.result()
    waiting = asyncio.wrap_future(work)
    waiting.add_done_callback(lambda done: done.cancelled() or done.exception())  # or asyncio logs it as unseen
    await asyncio.wait([waiting], timeout=_WAIT_SECONDS)
    return waiting.result() if waiting.done() else None


def _description(content: bytes | None) -> Response:
    # A file can be disproved, and is only for its namespace, so a proxy must not answer for the server.
    return Response(content, 200 if content else 202, {"Cache-Control": "no-store"}, OCTETS)


class _RangesResponse(Response):
    """Keeps the blobs open, or held, for exactly as long as they are being sent."""

    def __init__(self, server: Context, file: StoredPiece, parts: list[range]) -> None:
        super().__init__(None, 200, {"Content-Length": str(sum(map(len, parts)))}, OCTETS)
        self._server, self._file, self._parts = server, file, parts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextmanager_in_threadpool(self._reading()) as content:
            # Read before the headers go, so that an early fault gets a proper answer.
            first = await run_in_threadpool(next, content, b"")
            try:
                await StreamingResponse(itertools.chain([first], content), 200, self.headers)(scope, receive, send)
            except Problem as problem:
                logging.getLogger("epcache").error("The ranges were cut off: %s", problem.detail)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[Iterator[bytes]]:
        cache, served = self._server.cache, self._server.state.metrics.served.labels(self._server.caller.namespace)

        def content() -> Iterator[bytes]:
            for data in itertools.chain.from_iterable(map(read, self._parts)):
                served.inc(len(data))
                yield data

        with cache.store.task() as task:
            if not cache.store.blobs.is_local:
                cache.store.hold(cache.namespace, task, self._file.digests())
            with open_ranges(cache, self._file) as read:
                yield content()
