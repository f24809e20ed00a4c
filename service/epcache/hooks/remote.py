"""The only way by which a hook reaches the network: to origins that the operator configured."""

import base64
import contextlib
import fnmatch
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

import httpx
from pydantic import BaseModel, ValidationError

from ep_context.payload import CHUNK_BYTES
from epcache.config.hooks import Incoming, reveal
from epcache.domain.errors import Problem

_MAX_REDIRECTS = 5
_MAX_DOCUMENT_BYTES = 16 << 20
_TIMEOUT = httpx.Timeout(120, connect=10)
_PASSING = (408, 425, 429)
Document = TypeVar("Document", bound=BaseModel)


def origin_of(url: str) -> str:
    parts = urlsplit(url)
    host = f"[{parts.hostname}]" if ":" in (parts.hostname or "") else parts.hostname
    port = "" if parts.port in (None, {"http": 80, "https": 443}.get(parts.scheme)) else f":{parts.port}"
    return f"{parts.scheme}://{host}{port}"


def quoted(path: str) -> str:
    """A path from a registry or a delivery, as part of an address that it must not climb out of."""
    if {"", ".", ".."} & set(path.replace("\\", "/").split("/")):
        raise Problem("unsafe_path", f"The path {path!r} has an empty part, '.' or '..'. Use a plain relative path.")
    return quote(path)


def is_transient(problem: Problem) -> bool:
    return problem.status in (429, 503, 507) or problem.code == "invalid_settings"  # a secret's file, in rotation


def authorization_of(hook: Incoming) -> str | None:
    if hook.password:
        return "Basic " + base64.b64encode(f"{hook.username}:{reveal(hook.password)}".encode()).decode()
    return f"Bearer {reveal(hook.token)}" if hook.token else None


class Remote:
    """Credentials go to the origin of `url` alone. A fault that may pass is the problem `unavailable`."""

    def __init__(self, url: str, authorization: str | None = None, others: Sequence[str] = ()) -> None:
        self.url = url
        self.authorization = authorization
        self._origin = origin_of(str(httpx.URL(url)))
        self._others = [origin_of(each).replace("[", "[[]") for each in others]
        self._client = httpx.Client(timeout=_TIMEOUT, headers={"User-Agent": "epcache", "Accept-Encoding": "identity"})

    def close(self) -> None:
        self._client.close()

    @contextlib.contextmanager
    def open(self, method: str, url: str, *, allow: Collection[int] = (), **parts: Any) -> Iterator[httpx.Response]:
        """A response that has succeeded or whose status is in `allow`, with its body unread."""
        where = self._origin
        try:
            for _ in range(_MAX_REDIRECTS + 1):
                request = self._request(method, url, parts)
                where = origin_of(str(request.url))
                with contextlib.closing(self._client.send(request, stream=True)) as response:
                    if not (response.has_redirect_location and method in ("GET", "HEAD")):
                        if not (response.is_success or response.status_code in allow):
                            raise self._refusal(response, where)
                        yield response
                        return
                url, parts = str(request.url.join(response.headers["location"])), parts | {"params": None}
        except httpx.InvalidURL:
            raise Problem("upstream_refused", f"{where} gave an address that is not valid.") from None
        except httpx.HTTPError as error:
            # The text of a protocol error may quote a header.
            cause = f": {error}" if isinstance(error, httpx.ConnectError) else ""
            raise Problem("unavailable", f"{where} cannot be reached ({type(error).__name__}{cause}).") from None
        raise Problem("upstream_refused", f"{self._origin} redirected more than {_MAX_REDIRECTS} times.")

    def call(self, method: str, url: str, **parts: Any) -> httpx.Response:
        """For its status and headers."""
        with self.open(method, url, **parts) as response:
            return response

    def chunks(self, url: str, **parts: Any) -> Iterator[bytes]:
        with self.open("GET", url, **parts) as response:
            yield from response.iter_bytes(CHUNK_BYTES)

    def read(self, url: str, **parts: Any) -> bytes:
        body = bytearray()
        for chunk in self.chunks(url, **parts):
            body += chunk
            if len(body) > _MAX_DOCUMENT_BYTES:
                raise Problem("too_large", f"{self._origin} sent a document of over {_MAX_DOCUMENT_BYTES:,} bytes.")
        return bytes(body)

    def get(self, kind: type[Document], url: str, **parts: Any) -> Document:
        return self.parse(kind, self.read(url, **parts))

    def parse(self, kind: type[Document], body: bytes) -> Document:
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
        if origin != self._origin and not any(fnmatch.fnmatchcase(origin, each) for each in self._others):
            detail = f"{self._origin} points to {origin}. If that is to be trusted, add it to the hook's origins."
            raise Problem("forbidden_origin", detail)
        request.headers.pop("cookie", None)  # a cookie ignores the port
        if origin == self._origin and self.authorization:
            request.headers["authorization"] = self.authorization
        return request

    def _refusal(self, response: httpx.Response, where: str) -> Problem:
        """Without the body or the query, nor the path of a configured address: any of them may hold a secret."""
        status, request = response.status_code, response.request
        path = "" if request.url == httpx.URL(self.url) else f" {request.url.path}"
        said = f"{where} answered {status} to {request.method}{path}."
        if status >= 500 or status in _PASSING:
            return Problem("unavailable", said)
        if status == 404:
            return Problem("not_found", f"{said} Check the hook's url, and that the model is still there.")
        advice = "credentials" if status in (401, 403) else "url"
        return Problem("upstream_refused", f"{said} Check the hook's {advice}.")
