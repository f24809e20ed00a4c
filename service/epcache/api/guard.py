"""There is no login, so a web page in the operator's browser must not be able to drive the server."""

import ipaddress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from epcache.api.errors import respond
from epcache.problems import Problem
from epcache.settings import Settings


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class OriginGuard:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._open = settings.open
        self._allowed = {host.lower() for host in settings.allowed_hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope)) if scope["type"] == "http" else None
        await (respond(Problem("forbidden_origin", refusal)) if refusal else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers) -> str | None:
        address = headers.get("host", "localhost").lower()
        host = address if address.endswith("]") else address.rsplit(":", 1)[0]
        # A page can point its own name at 127.0.0.1, and is then of the same origin.
        if not (self._open or is_loopback(host) or host in self._allowed):
            return f"The server does not answer to the name {host!r}. Add it to allowed_hosts."
        origin = headers.get("origin", f"//{address}")
        if (source := origin.lower().partition("//")[2]) != address and source not in self._allowed:
            return f"Pages from {origin!r} may not call this server."
        return None
