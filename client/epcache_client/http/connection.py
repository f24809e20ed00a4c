"""HTTP to an epcache server: problems become exceptions, and transient errors are retried with backoff."""

import contextlib
import os
import random
import ssl
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import certifi
import httpx
import truststore
from pydantic import BaseModel, ValidationError

from epcache_base.addresses import with_scheme
from epcache_base.problems import Problem
from epcache_client.http.foreign_answers import foreign_problem
from epcache_client.protocol.spec import IN_A_REPLY
from epcache_client.terminal import Show

TIMEOUT = httpx.Timeout(300, connect=10, write=60)

# Not every transient code: to repeat a job's `timeout`, for one, would cost a whole compile.
_RETRIED_CODES = ("unavailable", "rate_limited", "queue_full", "incomplete_upload")
_AVOID_STORE_SECONDS = 600
_Result = TypeVar("_Result")
_Reply = TypeVar("_Reply", bound=BaseModel)


def parse(kind: type[_Reply], content: bytes) -> _Reply:
    """Return JSON as a `kind`. Unknown fields and values pass, even in the request that a job repeats."""
    return kind.model_validate_json(content, extra="allow", context=IN_A_REPLY)


def http_client(**arguments: Any) -> httpx.Client:
    """Return a client with the environment's proxies and the system's CAs. Raises `invalid_settings`."""
    try:
        return httpx.Client(verify=_tls_context(), **arguments)
    except (ImportError, ValueError) as error:
        raise Problem("invalid_settings", f"The proxy in the environment cannot be used: {error}") from None
    except OSError as error:
        raise Problem("invalid_settings", f"The CA bundle in SSL_CERT_FILE cannot be used: {error}") from None


class Connection:
    def __init__(self, url: str, token: str, patience: float, show: Show) -> None:
        self._avoids_store_until = 0.0
        self.patience = patience
        self.waits_when_busy = True
        self.show = show
        self._progress_at, self._failures = time.monotonic(), 0
        try:
            base = httpx.URL(with_scheme(url))
        except httpx.InvalidURL as error:
            raise Problem("invalid_request", f"The server's address is not a URL: {error}.") from None
        if base.scheme not in ("http", "https") or not base.host or (base.port or 0) > 65535:
            raise Problem("invalid_request", "The server's address is http://HOST:PORT or https://HOST.")
        if not (token.isascii() and token.isprintable()):
            raise Problem("unauthorized", "EPCACHE_TOKEN holds characters that no token has. Copy it again.")
        self._address = base.copy_with(userinfo=b"")
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._http = http_client(base_url=base, headers=headers, timeout=TIMEOUT)

    @property
    def avoids_store(self) -> bool:
        """Whether the server is to send all bytes itself."""
        return time.monotonic() < self._avoids_store_until

    def avoid_store(self) -> None:
        """Note that the object store has failed, so that a folder's files do not each wait for it."""
        self.show("downloading through the server, since its object store failed")
        self._avoids_store_until = time.monotonic() + _AVOID_STORE_SECONDS
        self.made_progress()  # the wait for the store is not the server's fault

    def limit_silence(self, seconds: float) -> None:
        """Give up a request, and so try it again, once nothing has moved for so long."""
        self._http.timeout = httpx.Timeout(seconds)

    def made_progress(self) -> None:
        """Restart the time limit and the backoff of retries."""
        self._progress_at, self._failures = time.monotonic(), 0

    def pause_after(self, problem: Problem) -> None:
        """Sleep before a retry. Raises `problem` if it is not retried, or after `patience` seconds without progress."""
        is_retried = problem.code in _RETRIED_CODES and (self.waits_when_busy or problem.status != 429)
        if not is_retried or time.monotonic() - self._progress_at >= self.patience:
            raise problem
        self.show(f"trying again: {problem.detail}")
        backoff = min(0.25 * 2 ** min(self._failures, 6) + random.uniform(0, 0.5), 10)
        self._failures += 1
        time.sleep(max(backoff, float(problem.extra.get("retry_after", 0))))

    def retry(self, action: Callable[[], _Result]) -> _Result:
        """Return the result of `action`, which is called again after a transient error."""
        self.made_progress()
        while True:
            try:
                return action()
            except Problem as problem:
                self.pause_after(problem)

    def call(self, method: str, path: str, read: Callable[[httpx.Response], _Result], **arguments: Any) -> _Result:
        """Make a request that is safe to repeat, and return what `read` makes of the response."""

        def once() -> _Result:
            with self.stream(method, path, **arguments) as response:
                response.read()
                return read(response)

        return self.retry(once)

    def get(self, kind: type[_Reply], path: str, **query: Any) -> _Reply:
        """Return the response to a GET as a `kind`. Query values of None are left out."""
        return self.request(
            kind, "GET", path, params={name: value for name, value in query.items() if value is not None}
        )

    def request(self, kind: type[_Reply], method: str, path: str, **arguments: Any) -> _Reply:
        """Make a request that is safe to repeat, and return the response as a `kind`."""
        return self.call(method, path, lambda response: parse(kind, response.content), **arguments)

    def send(self, method: str, path: str, **arguments: Any) -> None:
        """Make a request that is safe to repeat, and ignore the response's body."""
        self.call(method, path, lambda _: None, **arguments)

    @contextlib.contextmanager
    def stream(self, method: str, path: str, **arguments: Any) -> Iterator[httpx.Response]:
        """Make a request once, and yield the response unread. Raises `Problem` for any failure."""
        try:
            with self._http.stream(method, path, **arguments) as response:
                if not response.is_success:
                    raise _problem_of(response)
                yield response
        except httpx.HTTPError as error:
            if _is_untrusted(error):
                detail = (
                    f"The certificate of {self._address} is not trusted: {str(error).rstrip('.')}.{hint_for(error)}"
                )
                raise Problem("not_epcache", detail) from None
            cause = str(error) or type(error).__name__
            raise Problem("unavailable", f"No answer from {self._address}: {cause}.{hint_for(error)}") from None
        except ValidationError:
            raise Problem("not_epcache", f"{self._address} does not answer as epcache would.") from None

    def close(self) -> None:
        """Close the connections."""
        self._http.close()


def _tls_context() -> ssl.SSLContext:
    """Trust the CAs that the environment names, or else the system's and certifi's."""
    if os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR"):
        return httpx.create_ssl_context()
    context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(certifi.where())
    return context


def hint_for(error: httpx.HTTPError) -> str:
    """Return a space and a sentence on how to mend a failed connection; nothing if the cause is not known."""
    if _is_untrusted(error):
        return " Add its CA to the system's store, or name it in SSL_CERT_FILE."
    if isinstance(error, httpx.ProxyError):
        return " That is the answer of the proxy in HTTPS_PROXY. Check its login, or name the server in NO_PROXY."
    if "WRONG_VERSION_NUMBER" in str(error) or "RECORD_LAYER_FAILURE" in str(error):
        return " If that port has no TLS, begin the address with http://."
    return ""


def _problem_of(response: httpx.Response) -> Problem:
    if response.headers.get("content-type", "").partition(";")[0] == "application/problem+json":
        response.read()
        with contextlib.suppress(ValueError, TypeError, AttributeError):  # a gateway's own problem document
            return Problem.from_document(response.json())
    return foreign_problem(response)


def _is_untrusted(error: BaseException | None) -> bool:
    """Return whether a certificate was refused. Each system words that in its own way."""
    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error is not None
