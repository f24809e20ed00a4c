"""Answer a hit by digest on the event loop: the framework and a thread would take five times as long as the hit."""

import asyncio
import contextlib
import functools
from typing import NamedTuple

from fastapi import Request
from fastapi.security.utils import get_authorization_scheme_param
from pydantic import ValidationError
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from epcache import keys, proofs
from epcache.answers import answer
from epcache.api.context import Process
from epcache.api.receiving import IDLE_SECONDS
from epcache.api.sending import TAR
from epcache.problems import Outage, Problem
from epcache.store.artifacts import Artifacts, is_stale, record_uses
from epcache.store.contents import Contents
from epcache.targets import Plan
from epcache_client.manifest import Manifest
from epcache_client.wire import DEFAULT_TOOLCHAIN, Build

_QUERIES = (b"", b"wait=false", b"wait=true")
# These three bound what is kept to some 30 MiB.
_MAX_BODY_BYTES, _MAX_MANIFEST_CHARACTERS, _KEPT = 8 << 10, 24 << 10, 512
_USES_SECONDS = 0.25


class _Hit(NamedTuple):
    body: bytes
    digests: list[str]
    saved_seconds: float


class Hits:
    """In front of `POST /v1/builds`, for an index and a store on this machine.

    Each request reads its token, its artifact and its files' stamps afresh; only what is computed from those is kept.
    The route gets all that is not a plain hit, and so every refusal and all that could block.
    """

    def __init__(self, app: ASGIApp, process: Process) -> None:
        self._app = app
        self._process = process
        self._store = process.service.store
        self._used: set[tuple[str, str]] = set()
        self._planned = functools.lru_cache(_KEPT)(self._plan)
        self._rendered = functools.lru_cache(_KEPT)(self._render)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not (scope["path"] == "/v1/builds" and _is_plain(request := Request(scope))):
            return await self._app(scope, receive, send)
        messages = await _whole_body(receive)
        if hit := self._find(request, b"".join(message.get("body", b"") for message in messages)):
            headers = [(b"content-length", b"%d" % len(hit)), (b"content-type", b"application/json")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            return await send({"type": "http.response.body", "body": hit})

        async def replay() -> Message:
            return messages.pop(0) if messages else await receive()

        return await self._app(scope, replay, send)

    def _find(self, request: Request, body: bytes) -> bytes | None:
        scheme, secret = get_authorization_scheme_param(request.headers.get("authorization"))
        try:
            caller = self._process.gate.identify(request, secret if scheme.lower() == "bearer" else None)
            planned = self._planned(body)
            row = planned and Artifacts(self._store, caller.namespace).row_for(planned[1])
            hit = row and len(row.manifest) <= _MAX_MANIFEST_CHARACTERS and self._rendered(body, row.manifest)
            if not (row and hit and all(map(Contents(self._store, caller.namespace).is_untouched, hit.digests))):
                return None
            self._process.gate.count(caller.name)
        except (Problem, ValidationError, OSError):
            return None
        self._process.count(caller.namespace, "hit", hit.saved_seconds)
        if is_stale(row.used_at, self._store.database):
            if not self._used:
                asyncio.get_running_loop().call_later(_USES_SECONDS, self._hand_over_uses)
            self._used.add((caller.namespace, row.key))
        return hit.body

    def _plan(self, body: bytes) -> tuple[Plan, str] | None:
        build = Build.model_validate_json(body)
        # Other toolchains come and go, and may have to be probed first.
        if build.force or build.toolchain != DEFAULT_TOOLCHAIN:
            return None
        plan = self._process.targets.plan(build)
        return plan, keys.request_keys([plan])[0]

    def _render(self, body: bytes, stored: str) -> _Hit | None:
        manifest, planned = Manifest.model_validate_json(stored), self._planned(body)
        if not planned or manifest.disproved or not (proof := proofs.covering_proof(manifest, planned[0])):
            return None
        text = answer(manifest, planned[0].build, proof, "hit").model_dump_json() + "\n"
        digests = [file.sha256 for file in manifest.stored_files()]
        return _Hit(text.encode(), digests, manifest.report.startup.without_artifact_seconds)

    def _hand_over_uses(self) -> None:
        used, self._used = self._used, set()

        def record() -> None:
            with contextlib.suppress(Outage):
                record_uses(self._store.database, used)

        asyncio.get_running_loop().run_in_executor(None, record)


def _is_plain(request: Request) -> bool:
    return (
        request.method == "POST"
        and request.scope["query_string"] in _QUERIES
        and "transfer-encoding" not in request.headers  # which would override the length
        and int(request.headers.get("content-length", _MAX_BODY_BYTES)) < _MAX_BODY_BYTES
        and TAR not in request.headers.get("accept", "")
    )


async def _whole_body(receive: Receive) -> list[Message]:
    messages: list[Message] = []
    try:
        async with asyncio.timeout(IDLE_SECONDS):
            while not messages or messages[-1].get("more_body"):
                messages.append(await receive())
    except TimeoutError:
        messages.append({"type": "http.disconnect"})
    return messages
