"""The routes whose hits are repeated from memory, before FastAPI has parsed anything."""

import time
from collections.abc import Sequence

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool

from epcache.api.access import Caller
from epcache.api.context import ApiState, Context, is_counted, secret_of
from epcache.api.recent_hits import CHECK_SECONDS, RecentCaller, RecentHit, RecentHits, key_of
from epcache.api.request_bodies import Handler, JsonRoute
from epcache.api.responses import json_text
from epcache.app.submission import amounts_of_hit
from epcache_base.problems import Problem
from epcache_client.protocol.builds import Result
from epcache_client.protocol.spec import OpenModel


class HitResponse(Response):
    """An answer that needed no job, and so is the same for whoever sends that request with the same rights."""

    media_type = "application/json"

    def __init__(self, server: Context, body: OpenModel, outcome: Sequence[Result]) -> None:
        super().__init__(json_text(body))
        self.hit = RecentHit(bytes(self.body), amounts_of_hit(outcome), server.cache.files.found_intact)


class HitRoute(JsonRoute):
    """Repeats each `HitResponse` of its handler. Any refusal is left to the handler."""

    async def answer(self, request: Request, body: bytes, handler: Handler) -> Response:
        """Return the answer that this request has just had, or else the handler's."""
        state: ApiState = request.app.state.api
        recent = await state.hit_memory.current()
        caller = await _caller(request, state, recent)
        if caller is None:
            return await super().answer(request, body, handler)
        # The scope counts, since one who may not compile gets the best target that is cached.
        asked = (
            caller.namespace,
            caller.scope,
            self.path,
            request.scope["query_string"],
            request.headers.get("accept"),
        )
        key = key_of(asked, body)
        if (hit := recent.hits.get(key)) and await _is_intact(hit, state, caller):
            state.authenticator.note_request(caller)
            if is_counted(request):
                state.service.usage.add(caller.namespace, hit.amounts)
            return Response(hit.body, media_type=HitResponse.media_type)
        asked_at = time.monotonic()
        response = await super().answer(request, body, handler)
        if isinstance(response, HitResponse):
            response.hit.checked_at = asked_at
            recent.keep_hit(key, response.hit)
        return response


async def _is_intact(hit: RecentHit, state: ApiState, caller: Caller) -> bool:
    if (now := time.monotonic()) >= hit.checked_at + CHECK_SECONDS:
        if not await run_in_threadpool(hit.is_intact, state.service.store.blobs, caller.namespace):
            return False
        hit.checked_at = now
    return True


async def _caller(request: Request, state: ApiState, recent: RecentHits) -> Caller | None:
    secret = await secret_of(request)
    key = key_of(state.authenticator.credentials(request, secret))
    now, known = time.monotonic(), recent.callers.get(key)
    if known and now < known.checked_at + CHECK_SECONDS:
        return known.caller
    try:
        caller = await run_in_threadpool(state.authenticator.identify, request, secret)
    except Problem:
        return None
    recent.keep_caller(key, RecentCaller(caller, now))
    return caller
