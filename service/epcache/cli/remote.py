"""Compile on a server: submit, send what it lacks, and follow the job, so that no request has to last."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import httpx

from ep_context import Payload
from ep_context.files import sha256_of
from epcache.cli.connection import Connection
from epcache.cli.terminal import Show, size
from epcache.problems import Problem
from epcache_client.wire import (
    ACTIVE,
    MAX_PARTS,
    Accepted,
    Answer,
    ArtifactList,
    ArtifactSummary,
    File,
    Job,
    Open,
    Order,
    Results,
    TargetList,
)

# A file can vanish between its upload and its use, if another request with it ends meanwhile.
_UPLOAD_ROUNDS = 3
PART_BYTES = 32 << 20
_Result = TypeVar("_Result")
_Reply = TypeVar("_Reply", bound=Open)


class Remote:
    def __init__(self, url: str, patience: float, show: Show) -> None:
        self._show = show
        self._server = Connection(url, patience, show)

    def targets(self, toolchain: str) -> TargetList:
        return self._server.call("GET", "/v1/targets", _parse(TargetList), params={"toolchain": toolchain})

    def build(self, order: Order, files: Mapping[str, Path]) -> list[Answer]:
        return _supplying(lambda: self._submit(order), lambda digest: self._upload(digest, Payload(files[digest])))

    def download(self, answer: Answer, file: File) -> Iterator[bytes]:
        """Resumes where it was cut off. The digest, which the caller checks, shows a file that changed."""
        if not file.url.startswith("/v1/"):
            raise Problem("not_epcache", f"The server points to {file.url!r}, which is not one of its own routes.")
        done = 0
        for attempt in self._server.retrying():
            resume = {"Range": f"bytes={done}-"} if done else {}
            with attempt, self._server.stream("GET", file.url, headers=resume, follow_redirects=True) as response:
                position = done if response.status_code == 206 else 0
                for chunk in response.iter_bytes():
                    new = chunk[max(done - position, 0) :]
                    position += len(chunk)
                    if new:
                        done += len(new)
                        self._server.made_progress()
                        yield new

    def check(self, answer: Answer) -> None:
        self._server.call("POST", f"/v1/artifacts/{answer.key}/check", _ignore)

    def artifacts(self) -> Iterator[ArtifactSummary]:
        query: dict[str, str | int] = {"limit": 1000}
        while page := self._server.call("GET", "/v1/artifacts", _parse(ArtifactList), params=query).artifacts:
            yield from page
            query["after"] = page[-1].key

    def pin(self, key: str, pinned: bool) -> None:
        self._server.call("PUT" if pinned else "DELETE", f"/v1/artifacts/{key}/pin", _ignore)

    def delete(self, key: str) -> None:
        self._server.call("DELETE", f"/v1/artifacts/{key}", _ignore)

    def close(self) -> None:
        self._server.close()

    def _submit(self, order: Order) -> list[Answer]:
        def parse(response: httpx.Response) -> Accepted | Results:
            return _parse(Accepted)(response) if response.status_code == 202 else _parse(Results)(response)

        self._show("looking in the cache")
        # Without the defaults, so that an older server is asked for nothing that it does not know.
        body = order.model_dump(mode="json", exclude_defaults=True)
        reply = self._server.call("POST", "/v1/matrix", parse, params={"wait": False}, json=body)
        if isinstance(reply, Results):
            return reply.results
        return reply.adopt(self._server.retrying()(self._follow, reply.id))

    def _upload(self, digest: str, file: Payload) -> None:
        """A large file goes in parts, of which a later try, or a later run, sends only those that did not arrive."""
        step = max(PART_BYTES, file.size // MAX_PARTS + 1)
        if file.size <= step:
            self._put(digest, file, file.size)
            return
        spans = [Payload(file.path, start, min(step, file.size - start)) for start in range(0, file.size, step)]
        self._show(f"hashing the parts of {file.path.name}")
        digests = [sha256_of(span.chunks()) for span in spans]
        by_digest = dict(zip(digests, spans, strict=True))
        _supplying(
            lambda: self._server.call("POST", f"/v1/uploads/{digest}", _ignore, json={"parts": digests}),
            lambda part: self._put(part, by_digest[part], file.size),
        )

    def _put(self, digest: str, span: Payload, total: int) -> None:
        self._show(f"uploading {span.path.name}: {size(span.offset)} of {size(total)}")
        for attempt in self._server.retrying():
            body = {"content": span.chunks(), "headers": {"Content-Length": str(span.size)}}
            with attempt, self._server.stream("PUT", f"/v1/uploads/{digest}", **body):
                pass

    def _follow(self, job_id: str) -> Job:
        with self._server.stream("GET", f"/v1/jobs/{job_id}/events") as response:
            for line in _lines(response):
                self._server.made_progress()
                if line.startswith(b"data:"):
                    job = Job.model_validate_json(line.removeprefix(b"data:"))
                    self._show(job.phase or job.status)
                    if job.status not in ACTIVE:
                        return job
        raise Problem("unavailable", f"The server stopped telling of the job, which is kept: /v1/jobs/{job_id}.")


def _supplying(request: Callable[[], _Result], upload: Callable[[str], None]) -> _Result:
    """Make a request, and upload what it says is missing."""
    for _ in range(_UPLOAD_ROUNDS):
        try:
            return request()
        except Problem as problem:
            if problem.code != "missing_uploads":
                raise
            for digest in problem.extra["missing"]:
                upload(digest)
    return request()


def _parse(kind: type[_Reply]) -> Callable[[httpx.Response], _Reply]:
    return lambda response: kind.model_validate_json(response.content)


def _ignore(response: httpx.Response) -> None:
    pass


def _lines(response: httpx.Response) -> Iterator[bytes]:
    """httpx's own would also break at U+2028, which a name may hold, and yield a line that was cut off."""
    rest = b""
    for chunk in response.iter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        yield from lines
