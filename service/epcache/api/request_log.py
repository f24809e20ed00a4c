"""Give each request an id, and log how it ended."""

import logging
import re
import secrets
import time

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from epcache.config import logs

_USABLE_ID = re.compile(r"[A-Za-z0-9._-]{1,64}")
_PROBES = ("/healthz", "/readyz", "/metrics")

logger = logging.getLogger("epcache")


class RequestLog:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass a request on to the application."""
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if _USABLE_ID.fullmatch(given) else secrets.token_hex(8)
        status, started = 500, time.perf_counter()

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message)["X-Request-Id"] = request_id
            await send(message)

        logs.set_context(request_id=request_id)
        try:
            await self._app(scope, receive, send_with_id)
        finally:
            if status != 200 or scope["path"] not in _PROBES:
                # Not the query or the headers, which may hold anything.
                outcome = {"status": status, "seconds": round(time.perf_counter() - started, 3)}
                logger.info("%s %s", scope.get("method"), scope["path"], extra=outcome)
