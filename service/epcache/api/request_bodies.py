"""Read request bodies in bounded memory."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from pathlib import Path
from typing import Any

from fastapi import Request, Response
from fastapi.concurrency import contextmanager_in_threadpool, run_in_threadpool
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect
from starlette.types import Message

from ep_context.payload import CHUNK_BYTES
from epcache.store.namespace.cache import Cache
from epcache.uploads.bodies import Body, Part
from epcache.uploads.spool import Spools, UploadLimits
from epcache_base.memory import release_freed_memory
from epcache_base.problems import Problem

MAX_JSON_BYTES = 4 << 20
IDLE_SECONDS = 300
_WORTH_A_RELEASE_BYTES = 8 << 20
BINARY = {"schema": {"type": "string", "format": "binary"}}
Handler = Callable[[Request], Coroutine[Any, Any, Response]]


@contextlib.asynccontextmanager
async def upload_space(request: Request, cache: Cache) -> AsyncIterator[tuple[Path, Spools]]:
    """Yield a scratch folder for a request's body. Raises `too_large` if its declared length is past the limit."""
    length = int(request.headers.get("content-length", 0))
    UploadLimits(cache.settings).charge(length)
    async with contextmanager_in_threadpool(cache.store.scratch()) as scratch:
        with Spools.within(scratch) as spools:
            await run_in_threadpool(spools.expect, length)
            yield scratch, spools
    if length >= _WORTH_A_RELEASE_BYTES:
        # The compile that follows should not run beside this upload's idle buffers.
        await run_in_threadpool(release_freed_memory)


async def receive(request: Request, body: Body) -> tuple[list[Part], str]:
    """Feed a request to `body`, and return its files and its SHA-256. Raises `incomplete_upload`.

    A thread is taken only for each batch, so slow senders cannot use the threads up.
    """
    chunks = _chunks(request)

    def feed(data: bytes) -> asyncio.Future[None]:
        return asyncio.ensure_future(run_in_threadpool(body.feed, data))

    # The first bytes go at once: they may be reason enough to refuse.
    await (feeding := feed(await anext(chunks, b"")))
    batch: list[bytes] = []
    size = 0
    try:
        async for chunk in chunks:
            batch.append(chunk)
            if (size := size + len(chunk)) >= CHUNK_BYTES:
                await asyncio.shield(feeding)  # this batch has arrived while the one before was written
                feeding, batch, size = feed(b"".join(batch)), [], 0
    finally:
        await feeding  # its file must not be closed under it
    await feed(b"".join(batch))
    return await run_in_threadpool(body.finish)


async def _chunks(request: Request, total_seconds: float = math.inf) -> AsyncIterator[bytes]:
    stream, deadline = request.stream(), time.monotonic() + total_seconds
    try:
        while True:
            async with asyncio.timeout(min(IDLE_SECONDS, deadline - time.monotonic())):
                chunk = await anext(stream, b"")
            if not chunk:
                return
            yield chunk
    except (ClientDisconnect, TimeoutError):
        raise Problem("incomplete_upload", "The connection ended or stalled before the whole body arrived.") from None


class JsonRoute(APIRoute):
    """Takes a body of bounded size as JSON, whatever content type curl gave it."""

    def get_route_handler(self) -> Handler:
        """Return the route's handler, which raises `too_large` for a longer body."""
        handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            body = bytearray()
            # It is read before the token is checked, so it may not trickle for ever.
            async for chunk in _chunks(request, total_seconds=IDLE_SECONDS):
                body += chunk
                if len(body) > MAX_JSON_BYTES:
                    detail = f"This route takes at most {MAX_JSON_BYTES:,} bytes of JSON. Models go to /v1/compile."
                    raise Problem("too_large", detail)
            return await self.answer(request, bytes(body), handler)

        return handle

    async def answer(self, request: Request, body: bytes, handler: Handler) -> Response:
        """Have FastAPI's handler answer a request whose body has been read."""
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await request.receive()

        headers = [(b"content-type", b"application/json"), *request.scope["headers"]]
        return await handler(Request({**request.scope, "headers": headers}, replay))
