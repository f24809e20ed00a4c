"""The routes whose hits are repeated from memory, before FastAPI has parsed anything."""

import copy
import json
import time
from collections.abc import Sequence

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from typing_extensions import override

from ep_context.compile.messages import Probed
from epcache.api.access import Caller
from epcache.api.context import ApiState, Context, is_counted, secret_of
from epcache.api.recent_hits import CHECK_SECONDS, NamespaceView, RecentCaller, RecentHit, RecentHits, key_of
from epcache.api.request_bodies import Handler, JsonRoute
from epcache.api.responses import json_text
from epcache.app.devices import side_of
from epcache.app.submission import amounts_of_hit
from epcache.domain.candidates import what_fits
from epcache.domain.targets import Catalog, Targets
from epcache_base.problems import Problem
from epcache_client.protocol.builds import CACHED_HEADER, MACHINE_HEADER, Result
from epcache_client.protocol.models import Machine
from epcache_client.protocol.names import LATEST
from epcache_client.protocol.spec import OpenModel


class HitResponse(Response):
    """An answer that needed no job, and so is the same for whoever sends that request with the same rights."""

    media_type = "application/json"

    def __init__(self, server: Context, body: OpenModel, outcome: Sequence[Result]) -> None:
        super().__init__(json_text(body))
        self.hit = RecentHit(bytes(self.body), outcome[0].key, amounts_of_hit(outcome), server.cache.files.found_intact)


class HitRoute(JsonRoute):
    """Repeats each `HitResponse` of its handler. Any refusal is left to the handler."""

    async def answer(self, request: Request, body: bytes, handler: Handler) -> Response:
        """Return the answer that this request has just had, or else the handler's."""
        state: ApiState = request.app.state.api
        recent = await state.hit_memory.current()
        caller = await recent_caller(request, state, recent)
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
        key = key_of(asked, await self.essence(request, body, caller, recent))
        if (hit := recent.hits.get(key)) and await _is_intact(hit, state, caller):
            state.authenticator.note_request(caller)
            if is_counted(request) and request.headers.get(CACHED_HEADER) != hit.key:
                state.service.usage.add(caller.namespace, hit.amounts)
            return Response(hit.body, media_type=HitResponse.media_type)
        asked_at = time.monotonic()
        response = await super().answer(request, body, handler)
        if isinstance(response, HitResponse):
            response.hit.checked_at = asked_at
            recent.keep_hit(key, response.hit)
        return response

    async def essence(self, request: Request, body: bytes, caller: Caller, recent: RecentHits) -> bytes:
        """Return all of a request's body that its answer depends on."""
        return body


class ResolveRoute(HitRoute):
    """Machines differ in many details. Those that the same targets fit, on the same side of a rollout, share a hit."""

    @override
    async def essence(self, request: Request, body: bytes, caller: Caller, recent: RecentHits) -> bytes:
        machine_id, state = request.headers.get(MACHINE_HEADER), request.app.state.api
        try:
            fields = dict(json.loads(body))
            machine = Machine.model_validate(fields.pop("machine")) if fields.get("machine") else None
            wanted, reference = str(fields.get("target") or "") or None, str(fields.get("model"))
            view_key = (caller.namespace, wanted if machine else False)
            if (view := recent.views.get(view_key)) is None:
                view = await run_in_threadpool(_view_of, state, caller.namespace, machine, wanted)
                recent.keep_view(view_key, view)
            fits = what_fits(machine, wanted, view.targets) if machine else None
        except (ValueError, TypeError, RecursionError, Problem):  # the handler says what is wrong
            return repr(machine_id).encode() + body
        rollout = view.rollouts.get(reference if ":" in reference else f"{reference}:{LATEST}")
        return repr((fields, fits, rollout and side_of(rollout, machine_id))).encode()


class _RememberedCatalog:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._toolchains = catalog, catalog.toolchains()
        self._offers: dict[tuple[str, str | None], Probed | Problem] = {}

    def toolchains(self) -> list[str]:
        """Return the toolchains' names."""
        return self._toolchains

    def offer(self, toolchain: str, wanted: str | None = None) -> Probed:
        """Return a toolchain's targets, or raise as it did the first time."""
        if (toolchain, wanted) not in self._offers:
            try:
                self._offers[toolchain, wanted] = self._catalog.offer(toolchain, wanted)
            except Problem as problem:
                self._offers[toolchain, wanted] = problem
        if isinstance(found := self._offers[toolchain, wanted], Problem):
            raise copy.copy(found)
        return found


def _view_of(state: ApiState, namespace: str, machine: Machine | None, wanted: str | None) -> NamespaceView:
    """Return a view that has already asked the catalog all that such a request needs, so it no longer blocks."""
    cache = state.service.cache(namespace)
    catalog = _RememberedCatalog(state.submitter.targets_of(cache).catalog)
    targets = Targets(catalog, cache.settings.aliases)
    if machine:
        what_fits(machine, wanted, targets)
    rollouts = {f"{each.name}:{each.alias}": each for each in cache.releases.aliases() if each.candidate}
    return NamespaceView(targets, rollouts)


async def _is_intact(hit: RecentHit, state: ApiState, caller: Caller) -> bool:
    if (now := time.monotonic()) >= hit.checked_at + CHECK_SECONDS:
        if not await run_in_threadpool(hit.is_intact, state.service.store.blobs, caller.namespace):
            return False
        hit.checked_at = now
    return True


async def recent_caller(request: Request, state: ApiState, recent: RecentHits) -> Caller | None:
    """Return who has sent a request, from memory if possible; None if it would be refused."""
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
