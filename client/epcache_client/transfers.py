"""Move files to and from a server, so that a dropped connection costs little and a wrong file never appears."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import httpx

from epcache_client.connection import TIMEOUT, Connection
from epcache_client.files import chunks_of, sha256_of
from epcache_client.leftovers import resumable_name
from epcache_client.paths import relative_path, require_portable
from epcache_client.problems import Problem
from epcache_client.replacing import move, scratch_folder
from epcache_client.terminal import Show, counted, size
from epcache_client.wire import MAX_PARTS, File
from epcache_client.writeback import EagerWriter

# A file can vanish between its upload and its use, if another request with it ends meanwhile.
_UPLOAD_ROUNDS = 3
PART_BYTES = 32 << 20
_Result = TypeVar("_Result")

Download = Callable[[File, int], Iterator[bytes]]
"""A file's bytes from an offset on."""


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


def save_files(files: Sequence[File], folder: Path, fetch: Download, show: Show) -> None:
    """Write the files that one of epcache's own folders lacks. Raises `digest_mismatch` and `unsafe_path`.

    The model comes first in `files`, and is written last, so a failure leaves an earlier result usable.
    """
    require_portable(file.name for file in files)
    for file in reversed(files):
        if not is_saved(file, folder):
            path = folder / relative_path(file.name)
            path.parent.mkdir(parents=True, exist_ok=True)
            _save(file, path, fetch, show)


def is_saved(file: File, folder: Path) -> bool:
    """Return whether `folder` has this file, with the right content."""
    path = folder / relative_path(file.name)
    return path.is_file() and path.stat().st_size == file.size and sha256_of(path) == file.sha256


def download_into(partial: Path, file: File, fetch: Download, show: Show) -> None:
    """Download the rest of a file of which `partial` may have the start. Raises `digest_mismatch`, and deletes it."""
    # Not for appending: two processes that save one file then write the same bytes to the same places.
    with open(partial, "r+b", opener=lambda name, flags: os.open(name, flags | os.O_CREAT, 0o666)) as output:
        digest, writer = hashlib.file_digest(output, "sha256"), EagerWriter(output)
        for chunk in counted(fetch(file, output.tell()), show, f"saving {file.name}", file.size, output.tell()):
            digest.update(chunk)
            writer.write(chunk)
        output.flush()
        os.fsync(output.fileno())
    if digest.hexdigest() != file.sha256:
        partial.unlink(missing_ok=True)
        raise Problem("digest_mismatch", f"{file.name} arrived with the wrong digest, though the stored file is right.")


def _save(file: File, path: Path, fetch: Download, show: Show) -> None:
    """Download one file. What has arrived stays under a name of its own, where a later process finds it."""
    partial = path.with_name(resumable_name(file.sha256))
    download_into(partial, file, fetch, show)
    try:
        _put_in_place(partial, path)
    except (FileNotFoundError, PermissionError):
        if not (path.is_file() and sha256_of(path) == file.sha256):  # or another process was first
            raise


def _put_in_place(partial: Path, path: Path) -> None:
    try:
        move(partial, path)
    except PermissionError:
        # On Windows, another process that still writes the same file holds it.
        with scratch_folder(path.parent) as scratch:
            move(shutil.copyfile(partial, scratch / "copy"), path)
        with contextlib.suppress(OSError):
            partial.unlink()


def _upload(server: Connection, route: str, digest: str, path: Path) -> None:
    """Upload one file. A large one goes in parts, of which a later try sends only those that did not arrive."""
    total = path.stat().st_size
    step = max(PART_BYTES, total // MAX_PARTS + 1)

    def put(name: str, start: int) -> None:
        length = min(step, total - start)
        server.show(f"uploading {path.name}: {size(start)} of {size(total)}")

        def once() -> None:
            body = {"content": chunks_of(path, start, length), "headers": {"Content-Length": str(length)}}
            with server.stream("PUT", f"{route}/{name}", **body):
                pass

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
