"""Put a file together from its seeds and the server, or else download it plainly."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import httpx

from epcache_base.files import chunks_of
from epcache_base.problems import Problem
from epcache_client.http.connection import Connection
from epcache_client.http.deltas.ranges import read_ranges, route_of
from epcache_client.http.deltas.search import Segment, plan_segments
from epcache_client.http.deltas.seeds import Seed, choose_seeds, rank_seeds
from epcache_client.local.downloads import Download
from epcache_client.local.stamps import stamp_of
from epcache_client.protocol.builds import File
from epcache_client.protocol.chunks import decode_index, decode_sample

MIN_FILE_BYTES = 4 << 20
"""A smaller file arrives about as soon as the answers about it would."""
_SAMPLE_SECONDS, _INDEX_SECONDS = 5, 30
_INDEXED_BYTES_PER_SECOND = 50 << 20
"""A server that indexes more slowly than this is not waited for."""
_POLL_SECONDS = 0.5

SeedGroups = Callable[[], Iterable[Iterable[Path]]]
"""Returns files and folders that may hold a download's bytes. Each group is looked at, however large the others are."""


def save_with_deltas(server: Connection, groups: SeedGroups, plain: Download, save: Callable[[Download], None]) -> None:
    """Call `save` with a download that copies what it can. If that gives a wrong file, call it again with `plain`."""
    download = _DeltaDownload(server, groups, plain)
    try:
        save(download)
    except Problem as problem:
        if problem.code != "digest_mismatch" or not download.has_copied:
            raise
        save(plain)


class _DeltaDownload:
    def __init__(self, server: Connection, groups: SeedGroups, plain: Download) -> None:
        self._server, self._groups, self._plain = server, groups, plain
        self._is_refused = False
        self.has_copied = False

    def __call__(self, file: File, done: int) -> Iterator[bytes]:
        self.has_copied = False
        # Whatever goes wrong, the plain download goes on from there, and reports it if it is lasting.
        with contextlib.suppress(Problem, OSError, ValueError):
            if file.size - done >= MIN_FILE_BYTES and not self._is_refused:
                for data in self._assemble(file, self._plan(file, done)):
                    self.has_copied = True
                    done += len(data)
                    yield data
        if done < file.size or not self.has_copied:
            yield from self._plain(file, done)

    def _plan(self, file: File, done: int) -> list[Segment]:
        """Return the segments of the rest of a file; none if nothing of it is here."""
        if not (seeds := choose_seeds(self._groups(), file.size)):
            return []
        # A sample takes no pass over any file, so a download with nothing to reuse never waits for an index.
        if not (ranked := rank_seeds(seeds, decode_sample(self._describe(file, "sample", _SAMPLE_SECONDS)))):
            return []
        self._server.show(f"looking for parts of {file.name} on this machine")
        segments = plan_segments(decode_index(self._describe(file, "index", _INDEX_SECONDS), file.size), ranked, done)
        return segments if any(segment.seed for segment in segments) else []

    def _describe(self, file: File, what: str, timeout: float) -> bytes:
        """Return a file's sample or index. A failure is not retried, and the files that follow do not ask."""
        deadline = time.monotonic() + _INDEX_SECONDS + file.size / _INDEXED_BYTES_PER_SECOND
        try:
            while time.monotonic() < deadline:
                with self._server.stream("GET", route_of(file, what), timeout=timeout) as response:
                    if response.status_code != httpx.codes.ACCEPTED:
                        return _read_at_most(response, file.size // 16)
                time.sleep(_POLL_SECONDS)
            raise Problem("slow_server", f"The {what} of {file.name} takes too long.")
        except Problem:
            self._is_refused = True
            raise

    def _assemble(self, file: File, segments: Sequence[Segment]) -> Iterator[bytes]:
        missing = [range(segment.start, segment.end) for segment in segments if not segment.seed]
        with contextlib.closing(read_ranges(self._server, file, missing)) as fetched:
            for start, end, seed, offset in segments:
                if seed:
                    yield from _copy(seed, offset, end - start)
                    continue
                while start < end:
                    data = next(fetched)
                    start += len(data)
                    yield data
            next(fetched, None)  # which reads the answer to its end, so that its connection can be used again


def _copy(seed: Seed, offset: int, size: int) -> Iterator[bytes]:
    for data in chunks_of(seed.path, offset, size):
        if stamp_of(seed.path) != seed.stamp:
            raise OSError(f"{seed.path} has changed since it was searched")
        yield data


def _read_at_most(response: httpx.Response, limit: int) -> bytes:
    body = bytearray()
    for data in response.iter_bytes():
        body += data
        if len(body) > limit:
            raise Problem("not_epcache", "The description of a file is too long to be one.")
    return bytes(body)
