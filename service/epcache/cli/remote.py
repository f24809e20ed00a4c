"""Compile on a server: submit, send what it lacks, and follow the job, so that no request has to last."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import httpx
from pydantic import ValidationError

from ep_context import Payload
from ep_context.payload import CHUNK_BYTES
from epcache.cli.terminal import Show, counted
from epcache.problems import Problem
from epcache.wire import ACTIVE, Accepted, Answer, File, Job, Order, Results, TargetList

# A file can vanish between its upload and the submit, if another request with it fails meanwhile.
_UPLOAD_ROUNDS = 3
_RECONNECT_SECONDS = 120


class Remote:
    def __init__(self, url: str, show: Show) -> None:
        self._show = show
        try:
            base = httpx.URL(url if "://" in url else f"http://{url}")
        except httpx.InvalidURL as error:
            raise Problem("invalid_request", f"The server's address is not a URL: {error}.") from None
        self._where = base.copy_with(userinfo=b"")
        self._http = httpx.Client(base_url=base, timeout=httpx.Timeout(300, connect=10))

    def targets(self, toolchain: str) -> TargetList:
        with self._request("GET", "/v1/targets", params={"toolchain": toolchain}) as response:
            return TargetList.model_validate_json(response.read())

    def build(self, order: Order, files: Mapping[str, Path]) -> list[Answer]:
        for _ in range(_UPLOAD_ROUNDS):
            try:
                return self._submit(order)
            except Problem as problem:
                if problem.code != "missing_uploads":
                    raise
                for digest in problem.extra["missing"]:
                    self._upload(digest, Payload(files[digest]))
        return self._submit(order)

    def download(self, answer: Answer, file: File) -> Iterator[bytes]:
        if not file.url.startswith("/v1/"):
            raise Problem("unavailable", f"The server points to {file.url!r}, which is not one of its own routes.")
        with self._request("GET", file.url) as response:
            yield from response.iter_bytes(CHUNK_BYTES)

    def close(self) -> None:
        self._http.close()

    def _submit(self, order: Order) -> list[Answer]:
        self._show("looking in the cache")
        # Without the defaults, so that an older server is asked for nothing that it does not know.
        body = order.model_dump(mode="json", exclude_defaults=True)
        with self._request("POST", "/v1/matrix", params={"wait": False}, json=body) as response:
            if response.status_code != 202:
                return Results.model_validate_json(response.read()).results
            accepted = Accepted.model_validate_json(response.read())
        job = self._follow(accepted)
        if job.problem:
            raise Problem.from_document(job.problem.model_dump())
        return accepted.adopt(job.results)

    def _upload(self, digest: str, file: Payload) -> None:
        content = counted(file.chunks(), self._show, "uploading", file.size)
        with self._request("PUT", f"/v1/uploads/{digest}", content=content, headers={"Content-Length": str(file.size)}):
            pass

    def _follow(self, job: Job) -> Job:
        """Connects again when a proxy cuts the stream or the server restarts."""
        heard_at = time.monotonic()
        while True:
            try:
                with self._request("GET", f"/v1/jobs/{job.id}/events") as response:
                    for line in _lines(response):
                        heard_at = time.monotonic()
                        if line.startswith(b"data:"):
                            job = Job.model_validate_json(line.removeprefix(b"data:"))
                            self._show(job.phase or job.status)
                            if job.status not in ACTIVE:
                                return job
            except Problem as problem:
                if problem.code != "unavailable":
                    raise
            if time.monotonic() - heard_at > _RECONNECT_SECONDS:
                raise Problem("unavailable", f"{self._where} stopped answering. The job is kept: {job.url}.")
            time.sleep(0.5)

    @contextlib.contextmanager
    def _request(self, method: str, path: str, **arguments: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **arguments) as response:
                if response.headers.get("content-type") == "application/problem+json":
                    response.read()
                    raise Problem.from_document(response.json())
                if not response.is_success:
                    status = f"{response.status_code} {response.reason_phrase}"
                    raise Problem("unavailable", f"{self._where} answers {status}, and not as epcache would.")
                yield response
        except httpx.HTTPError as error:
            raise Problem("unavailable", f"No answer from {self._where}: {error or type(error).__name__}.") from None
        except ValidationError:
            raise Problem("unavailable", f"{self._where} does not answer as epcache would.") from None


def _lines(response: httpx.Response) -> Iterator[bytes]:
    """httpx's own would also break at U+2028, which a name may hold, and yield a line that was cut off."""
    rest = b""
    for chunk in response.iter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        yield from lines
