"""Who is calling, what they may do, and how often."""

import threading
import time
from collections import Counter
from typing import NamedTuple

from fastapi import Request

from epcache.app.service import Service
from epcache.config import logs
from epcache.config.sandbox import require_sandbox
from epcache.store.index.tokens import INCLUDED, Scope
from epcache_base.addresses import is_loopback
from epcache_base.problems import Problem

_PROXY_HEADERS = (
    *("forwarded", "via", "x-forwarded-", "x-original-", "x-real-ip", "x-client-ip", "x-envoy-"),
    *("cf-connecting-ip", "true-client-ip"),
)
"""How their names begin."""


class Caller(NamedTuple):
    namespace: str
    scope: Scope
    name: str
    """The token's id, or else the address."""
    has_token: bool = True

    def require(self, scope: Scope) -> None:
        """Raise `forbidden` unless the caller's scope includes `scope`."""
        if scope not in INCLUDED[self.scope]:
            raise Problem("forbidden", f"This needs a token with the scope {scope!r}, and yours has {self.scope!r}.")


def _is_forwarded(request: Request) -> bool:
    """Return whether a request shows that it came through a proxy, whose callers could be anywhere."""
    # By default nginx adds no header and hides the caller's Host, but speaks HTTP/1.0, which today's clients do not.
    return request.scope["http_version"] == "1.0" or any(name.startswith(_PROXY_HEADERS) for name in request.headers)


def _address(request: Request) -> str:
    return request.client.host if request.client else ""


class Authenticator:
    def __init__(self, service: Service) -> None:
        self._settings = service.settings
        self._tokens = service.tokens
        self._minute = 0
        self._requests: Counter[str] = Counter()
        self._counting = threading.Lock()
        self._refusal_of_proxies = None
        try:
            require_sandbox(self._settings, is_behind_proxy=True)
        except Problem as problem:
            self._refusal_of_proxies = problem.detail

    def admit(self, request: Request, secret: str | None) -> Caller:
        """Return who sent a request with this token, and count it. Raises a 401, 403 or 429 problem."""
        try:
            caller = self.identify(request, secret)
        except Problem:
            self._count(_address(request))
            raise
        self.note_request(caller)
        return caller

    def note_request(self, caller: Caller) -> None:
        """Count a request of a known caller. Raises `rate_limited`."""
        if caller.scope != "metrics":
            logs.extend_context(namespace=caller.namespace)
        self._count(caller.name)

    @staticmethod
    def credentials(request: Request, secret: str | None) -> list[str | None]:
        """Return all of a request that `identify` goes by."""
        route = "forwarded" if _is_forwarded(request) else "direct"
        if secret is not None:
            return [route, secret]
        return [route, _address(request), request.headers.get("host"), request.headers.get("origin")]

    def identify(self, request: Request, secret: str | None) -> Caller:
        """Return who sent a request with this token, as things stand now. Raises a 401 or 403 problem."""
        caller = self._anonymous(request) if secret is None else Caller(*self._tokens.check(secret))
        if self._refusal_of_proxies and _is_forwarded(request):
            raise Problem("forbidden_origin", self._refusal_of_proxies)
        return caller

    def _anonymous(self, request: Request) -> Caller:
        if not self._settings.open and (self._tokens.are_in_use() or not is_loopback(self._settings.host)):
            raise Problem(
                "unauthorized", "Send a token: `Authorization: Bearer TOKEN`, or EPCACHE_TOKEN for the command."
            )
        if not self._settings.open and _is_forwarded(request):
            raise Problem(
                "forbidden_origin",
                f"This request for {request.headers.get('host', '')!r} looks forwarded by a proxy, and a server with "
                "no tokens answers only its own machine. Make a token with `epcache token create`; or, if all who can "
                "reach the proxy are trusted, say so with --open. If you meant no proxy, name the server in NO_PROXY.",
            )
        self._refuse_web_pages(request)
        return Caller(self._settings.namespace, "admin", _address(request), has_token=False)

    def _refuse_web_pages(self, request: Request) -> None:
        allowed = {host.lower() for host in self._settings.allowed_hosts}
        address = request.headers.get("host", "localhost").lower()
        host = address if address.endswith("]") else address.rsplit(":", 1)[0]
        # A page can point its own name at 127.0.0.1, and is then of the same origin.
        if is_loopback(self._settings.host) and not (is_loopback(host) or host in allowed):
            raise Problem(
                "forbidden_origin", f"The server does not answer to the name {host!r}. Add it to allowed_hosts."
            )
        origin = request.headers.get("origin", f"//{address}")
        if (source := origin.lower().partition("//")[2]) != address and source not in allowed:
            raise Problem("forbidden_origin", f"Pages from {origin!r} may not call this server.")

    def _count(self, caller: str) -> None:
        minute, second = divmod(int(time.monotonic()), 60)
        with self._counting:
            if minute != self._minute:
                self._minute, self._requests = minute, Counter()
            self._requests[caller] += 1
            if self._requests[caller] > (limit := self._settings.max_requests_per_minute):
                detail = f"More than {limit:,} requests in a minute (max_requests_per_minute). Wait {60 - second} s."
                raise Problem("rate_limited", detail, retry_after=60 - second)
