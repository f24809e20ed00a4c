"""The HTTP client of all hooks. It reaches only the origins that the operator configured."""

import base64
import contextlib
import fnmatch
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

import httpx
from pydantic import BaseModel, ValidationError

from ep_context.payload import CHUNK_BYTES
from epcache.config.hooks import RegistryHook, read_secret
from epcache_base.problems import Problem
from epcache_client.http.connection import hint_for, http_client

_MAX_REDIRECTS = 5
_MAX_DOCUMENT_BYTES = 16 << 20
_TIMEOUT = httpx.Timeout(120, connect=10)
_TRANSIENT_STATUSES = (408, 425, 429)
Document = TypeVar("Document", bound=BaseModel)


def origin_of(url: str) -> str:
    """Return the scheme, host and port of `url`, without a default port."""
    parts = urlsplit(url)
    host = f"[{parts.hostname}]" if ":" in (parts.hostname or "") else parts.hostname
    port = "" if parts.port in (None, {"http": 80, "https": 443}.get(parts.scheme)) else f":{parts.port}"
    return f"{parts.scheme}://{host}{port}"


def quoted(path: str) -> str:
    """Return an untrusted path quoted for a URL. Raises `unsafe_path` if it could leave its folder."""
    if {"", ".", ".."} & set(path.replace("\\", "/").split("/")):
        raise Problem("unsafe_path", f"The path {path!r} has an empty part, '.' or '..'. Use a plain relative path.")
    return quote(path)


def should_retry(problem: Problem) -> bool:
    """Return whether a delivery is retried by itself after `problem`. Its user may retry any other."""
    return problem.status in (429, 503, 507) or problem.code == "invalid_settings"  # a secret's file, in rotation


def authorization_of(hook: RegistryHook) -> str | None:
    """Return the Authorization header for the hook's credentials, if it has any."""
    if hook.password:
        return "Basic " + base64.b64encode(f"{hook.username}:{read_secret(hook.password)}".encode()).decode()
    return f"Bearer {read_secret(hook.token)}" if hook.token else None


class RemoteClient:
    """Sends credentials only to the origin of `url`. A transient error is raised as `unavailable`."""

    def __init__(self, url: str, authorization: str | None = None, other_origins: Sequence[str] = ()) -> None:
        self.url = url
        self.authorization = authorization
        self.advice_on_403: Mapping[bytes, str] = {}
        """For refusals that have nothing to do with credentials, by how their bodies begin."""
        self._origin = origin_of(str(httpx.URL(url)))
        self._other_origins = [origin_of(each).replace("[", "[[]") for each in other_origins]
        self._client = http_client(timeout=_TIMEOUT, headers={"User-Agent": "epcache", "Accept-Encoding": "identity"})

    def close(self) -> None:
        """Close the connections."""
        self._client.close()

    @contextlib.contextmanager
    def open(self, method: str, url: str, *, allow: Collection[int] = (), **parts: Any) -> Iterator[httpx.Response]:
        """Send a request, and yield the response with its body unread. `parts` are httpx's arguments.

        An error status that is not in `allow` raises a `Problem`. Only GET and HEAD follow redirects.
        """
        where = self._origin
        try:
            for _ in range(_MAX_REDIRECTS + 1):
                request = self._request(method, url, parts)
                where = origin_of(str(request.url))
                with contextlib.closing(self._client.send(request, stream=True)) as response:
                    if not (response.has_redirect_location and method in ("GET", "HEAD")):
                        if not (response.is_success or response.status_code in allow):
                            raise self._problem_for(response, where)
                        yield response
                        return
                url, parts = str(request.url.join(response.headers["location"])), parts | {"params": None}
        except httpx.InvalidURL:
            raise Problem("upstream_refused", f"{where} gave an address that is not valid.") from None
        except httpx.HTTPError as error:
            # The text of a protocol error may quote a header.
            cause = f": {error}" if isinstance(error, httpx.ConnectError) else ""
            detail = f"{where} cannot be reached ({type(error).__name__}{cause}).{hint_for(error)}"
            raise Problem("unavailable", detail) from None
        raise Problem("upstream_refused", f"{self._origin} redirected more than {_MAX_REDIRECTS} times.")

    def call(self, method: str, url: str, **parts: Any) -> httpx.Response:
        """Send a request, and return the response for its status and headers."""
        with self.open(method, url, **parts) as response:
            return response

    def chunks(self, url: str, **parts: Any) -> Iterator[bytes]:
        """Stream the body at `url`."""
        with self.open("GET", url, **parts) as response:
            yield from response.iter_bytes(CHUNK_BYTES)

    def read(self, url: str, **parts: Any) -> bytes:
        """Return the body at `url`. Raises `too_large` past 16 MiB."""
        body = bytearray()
        for chunk in self.chunks(url, **parts):
            body += chunk
            if len(body) > _MAX_DOCUMENT_BYTES:
                raise Problem("too_large", f"{self._origin} sent a document of over {_MAX_DOCUMENT_BYTES:,} bytes.")
        return bytes(body)

    def get(self, kind: type[Document], url: str, **parts: Any) -> Document:
        """Return the JSON at `url` as a `kind`."""
        return self.parse(kind, self.read(url, **parts))

    def parse(self, kind: type[Document], body: bytes) -> Document:
        """Return a response's JSON body as a `kind`. Raises `upstream_refused` if it is not one."""
        try:
            return kind.model_validate_json(body)
        except ValidationError:
            detail = f"{self._origin} does not answer as this kind of registry does. Check the hook's kind and url."
            raise Problem("upstream_refused", detail) from None

    def _request(self, method: str, url: str, parts: Mapping[str, Any]) -> httpx.Request:
        request = self._client.build_request(method, url, **parts)
        try:
            origin = origin_of(str(request.url))
        except ValueError:
            raise httpx.InvalidURL(url) from None
        if origin != self._origin and not any(fnmatch.fnmatchcase(origin, each) for each in self._other_origins):
            detail = f"{self._origin} points to {origin}. If that is to be trusted, add it to the hook's origins."
            raise Problem("forbidden_origin", detail)
        request.headers.pop("cookie", None)  # a cookie ignores the port
        if origin == self._origin and self.authorization:
            request.headers["authorization"] = self.authorization
        return request

    def _problem_for(self, response: httpx.Response, where: str) -> Problem:
        """Describe an error status, without the body, the query or a configured path: any may hold a secret."""
        status, request = response.status_code, response.request
        path = "" if request.url == httpx.URL(self.url) else f" {request.url.path}"
        detail = f"{where} answered {status} to {request.method}{path}."
        if status >= 500 or status in _TRANSIENT_STATUSES:
            return Problem("unavailable", detail)
        if status == 404:
            return Problem("not_found", f"{detail} Check the hook's url, and that the model is still there.")
        if status == 403 and self.advice_on_403:
            body = next(response.iter_bytes(1024), b"")
            for start, advice in self.advice_on_403.items():
                if body.startswith(start):
                    return Problem("upstream_refused", f"{detail} {advice}")
        advice = "credentials" if status in (401, 403) else "url"
        return Problem("upstream_refused", f"{detail} Check the hook's {advice}.")
