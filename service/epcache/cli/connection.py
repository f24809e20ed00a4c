"""HTTP to an epcache server: problems become exceptions, and passing faults are retried with backoff."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import httpx
import tenacity
from pydantic import ValidationError

from epcache.cli.terminal import Show
from epcache.problems import Problem

_PASSING = ("unavailable", "rate_limited", "queue_full", "incomplete_upload")
_PROXY_FAULTS = (408, 429, 500, 502, 503, 504)
_Result = TypeVar("_Result")


class Connection:
    def __init__(self, url: str, patience: float, show: Show) -> None:
        self._patience = patience
        self._show = show
        self._progress_at = time.monotonic()
        try:
            base = httpx.URL(url if "://" in url else f"http://{url}")
        except httpx.InvalidURL as error:
            raise Problem("invalid_request", f"The server's address is not a URL: {error}.") from None
        if base.scheme not in ("http", "https") or not base.host or (base.port or 0) > 65535:
            raise Problem("invalid_request", "The server's address is http://HOST:PORT or https://HOST.")
        token = os.environ.get("EPCACHE_TOKEN", "").strip()
        if not (token.isascii() and token.isprintable()):
            raise Problem("unauthorized", "EPCACHE_TOKEN holds characters that no token has. Copy it again.")
        self._where = base.copy_with(userinfo=b"")
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        try:
            self._http = httpx.Client(base_url=base, headers=headers, timeout=httpx.Timeout(300, connect=10, write=60))
        except (ImportError, ValueError) as error:
            raise Problem("invalid_settings", f"The proxy in the environment cannot be used: {error}") from None

    def made_progress(self) -> None:
        self._progress_at = time.monotonic()

    def retrying(self) -> tenacity.Retrying:
        """Gives up when `patience` seconds have passed without progress."""
        self.made_progress()
        backoff = tenacity.wait_exponential_jitter(0.25, 10, jitter=0.5)

        def wait(state: tenacity.RetryCallState) -> float:
            problem: Any = state.outcome and state.outcome.exception()
            self._show(f"trying again: {problem.detail}")
            return max(backoff(state), float(problem.extra.get("retry_after", 0)))

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: isinstance(error, Problem) and error.code in _PASSING),
            stop=lambda _: time.monotonic() - self._progress_at >= self._patience,
            wait=wait,
            reraise=True,
        )

    def call(self, method: str, path: str, parse: Callable[[httpx.Response], _Result], **arguments: Any) -> _Result:
        """For a request that may be repeated."""

        def once() -> _Result:
            with self.stream(method, path, **arguments) as response:
                response.read()
                return parse(response)

        return self.retrying()(once)

    @contextlib.contextmanager
    def stream(self, method: str, path: str, **arguments: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **arguments) as response:
                if response.headers.get("content-type") == "application/problem+json":
                    response.read()
                    raise Problem.from_document(response.json())
                if not response.is_success:
                    code = "unavailable" if response.status_code in _PROXY_FAULTS else "not_epcache"
                    where = response.url.copy_with(userinfo=b"", query=None)
                    raise Problem(code, f"{where} answers {response.status_code} {response.reason_phrase}.")
                yield response
        except httpx.HTTPError as error:
            raise Problem(
                "unavailable", f"No answer from {self._where}: {str(error) or type(error).__name__}."
            ) from None
        except ValidationError:
            raise Problem("not_epcache", f"{self._where} does not answer as epcache would.") from None

    def close(self) -> None:
        self._http.close()
