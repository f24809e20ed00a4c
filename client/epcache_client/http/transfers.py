"""Move files to and from a server, and go on where a connection dropped."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import httpx

from epcache_base.files import chunks_of, sha256_of
from epcache_base.problems import Problem
from epcache_client.http.connection import TIMEOUT, Connection
from epcache_client.protocol.builds import MAX_PARTS, File
from epcache_client.terminal import size

# A file can vanish between its upload and its use, if another request with it ends meanwhile.
_UPLOAD_ROUNDS = 3
PART_BYTES = 32 << 20
_Result = TypeVar("_Result")


def with_uploads(
    server: Connection, request: Callable[[], _Result], files: Mapping[str, Path], route: str = "/v1/uploads"
) -> _Result:
    """Make a request, and upload to `route` what it says is missing. `files` are by digest."""
    return _upload_missing(request, files, lambda digest: _upload(server, route, digest, files[digest]))


def download(server: Connection, file: File, done: int) -> Iterator[bytes]:
    """Yield a file's bytes from the offset `done` on, and resume when cut off. The caller checks the digest.

    If the server redirects to its object store, and that fails, the server is asked to send the bytes itself.
    """
    if not file.url.startswith("/v1/"):
        raise Problem("not_epcache", f"The server points to {file.url!r}, which is not one of its own routes.")
    server.made_progress()
    while done < file.size:
        resume = {"Range": f"bytes={done}-"} if done else {}
        avoids_store, redirects = server.avoids_store, _Redirects()
        url = str(httpx.URL(file.url).copy_set_param("redirect", "false")) if avoids_store else file.url
        try:
            following = {"follow_redirects": True, "extensions": {"trace": redirects.trace}}
            with server.stream("GET", url, headers=resume, **following) as response:
                position = done if response.status_code == 206 else 0
                for chunk in response.iter_bytes():
                    new = chunk[max(done - position, 0) : file.size - position]
                    position += len(chunk)
                    if new:
                        done += len(new)
                        server.made_progress()
                        yield new
                    if position > file.size:
                        break
            return
        except Problem as problem:
            if redirects.seen and not avoids_store:
                server.avoid_store()
            else:
                server.pause_after(problem)


class _Redirects:
    """Whether a request was redirected. One that fails has no response whose history would say so."""

    seen = False

    def trace(self, event: str, details: dict[str, Any]) -> None:
        if event == "http11.receive_response_headers.complete":
            _, status, *_ = details["return_value"]
            self.seen |= status == httpx.codes.TEMPORARY_REDIRECT


def _upload(server: Connection, route: str, digest: str, path: Path) -> None:
    """Upload one file. A large one goes in parts, of which a later try sends only those that did not arrive."""
    total = path.stat().st_size
    step = max(PART_BYTES, total // MAX_PARTS + 1)

    def put(name: str, start: int) -> None:
        length = min(step, total - start)
        server.show(f"uploading {path.name}: {size(start)} of {size(total)}")

        def once() -> None:
            body = {"content": chunks_of(path, start, length), "headers": {"Content-Length": str(length)}}
            with server.stream("PUT", f"{route}/{name}", **body) as response:
                response.read()  # or the connection is closed, and each of a thousand files opens its own

        server.retry(once)

    if total <= step:
        put(digest, 0)
        return
    server.show(f"hashing the parts of {path.name}")
    starts = range(0, total, step)
    parts = [sha256_of(path, start, min(step, total - start)) for start in starts]
    by_digest = dict(zip(parts, starts, strict=True))
    _upload_missing(
        lambda: server.send("POST", f"{route}/{digest}", json={"parts": parts}, timeout=TIMEOUT),
        by_digest,
        lambda part: put(part, by_digest[part]),
    )


def _upload_missing(
    request: Callable[[], _Result], available: Mapping[str, object], upload: Callable[[str], None]
) -> _Result:
    for _ in range(_UPLOAD_ROUNDS):
        try:
            return request()
        except Problem as problem:
            if problem.code != "missing_uploads" or not available.keys() >= set(problem.extra["missing"]):
                raise
            for digest in problem.extra["missing"]:
                upload(digest)
    return request()
