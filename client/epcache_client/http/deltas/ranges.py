"""Fetch many ranges of a file in few requests, from the server or from its object store."""

import itertools
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from urllib.parse import quote

import httpx

from epcache_base.problems import Problem
from epcache_client.http.connection import Connection, parse
from epcache_client.protocol.builds import File
from epcache_client.protocol.chunks import MAX_RANGES, StoreAddress

_MAX_FAILURES = 3
_JOINED_GAP_BYTES = 64 << 10
"""An object store takes one range in a request, and a request costs more than so many bytes."""
_STORE_REQUESTS, _BYTES_PER_STORE_REQUEST = 48, 16 << 20
"""It gets at most that many requests, and one more for each so many bytes of the file."""


def route_of(file: File, what: str) -> str:
    """Return the address of a file's `sample`, `index` or `ranges`."""
    return f"/v1/chunks/{quote(file.sha256, safe='')}/{what}?url={quote(file.url, safe='')}"


def read_ranges(server: Connection, file: File, ranges: Sequence[range]) -> Generator[bytes, None, None]:
    """Yield the bytes of ascending ranges, and resume when cut off. No piece lies in two ranges.

    Raises `Problem` once a few tries in a row have brought nothing.
    """
    wanted, failures = deque(ranges), 0
    server.made_progress()
    while wanted:
        first = wanted[0].start
        try:
            address = yield from _from_server(server, file, wanted)
            if address:
                yield from _from_store(server, address, file, wanted)
        except Problem as problem:
            if wanted and wanted[0].start == first:
                failures += 1
                if failures == _MAX_FAILURES:
                    raise
                server.pause_after(problem)
                continue
        failures = 0
        server.made_progress()


def joined(ranges: Sequence[range], limit: int) -> list[range]:
    """Return at most `limit` ranges that cover `ranges`. The shortest gaps are closed first."""
    gaps = [(after.start - before.stop, n) for n, (before, after) in enumerate(itertools.pairwise(ranges), 1)]
    widest = sorted(gaps, reverse=True)[: limit - 1]
    cuts = [0, *sorted(n for gap, n in widest if gap > _JOINED_GAP_BYTES), len(ranges)]
    return [range(ranges[first].start, ranges[end - 1].stop) for first, end in itertools.pairwise(cuts)]


def _from_server(server: Connection, file: File, wanted: deque[range]) -> Generator[bytes, None, str | None]:
    """Yield the first of the wanted ranges, or return the address in the object store that has them."""
    asked = list(itertools.islice(wanted, MAX_RANGES))
    url = route_of(file, "ranges") + ("&redirect=false" if server.avoids_store else "")
    with server.stream("POST", url, json={"ranges": [(each.start, each.stop) for each in asked]}) as response:
        if response.headers.get("content-type", "").startswith("application/json") and not server.avoids_store:
            return parse(StoreAddress, response.read()).url
        yield from _take(response, asked, wanted)
    return None


def _from_store(server: Connection, address: str, file: File, wanted: deque[range]) -> Iterator[bytes]:
    """Yield the wanted ranges, until the address fails. One that has worked may just have expired."""
    first = wanted[0].start
    try:
        for span in joined(list(wanted), _STORE_REQUESTS + file.size // _BYTES_PER_STORE_REQUEST):
            asked = f"{span.start}-{span.stop - 1}"
            with server.stream("GET", address, headers={"Range": f"bytes={asked}"}, auth=_without_token) as response:
                if not response.headers.get("content-range", "").startswith(f"bytes {asked}/"):
                    raise Problem("not_epcache", "The object store, or a proxy before it, ignores Range.")
                yield from _take(response, [span], wanted)
    except (Problem, httpx.InvalidURL):
        if wanted and wanted[0].start == first:
            server.avoid_store()


def _without_token(request: httpx.Request) -> httpx.Request:
    request.headers.pop("authorization", None)
    return request


def _take(response: httpx.Response, spans: Sequence[range], wanted: deque[range]) -> Iterator[bytes]:
    """Yield what is wanted of a body that holds `spans` of the file, and take that off `wanted`."""
    expected = deque(spans)
    for data in response.iter_bytes():
        used = 0
        while used < len(data):
            if not expected:
                raise Problem("not_epcache", "The answer is longer than the ranges that were asked for.")
            if gap := wanted[0].start - expected[0].start:
                count = min(gap, len(data) - used)
            else:
                count = min(len(wanted[0]), len(data) - used)
                _shorten(wanted, count)
                yield data[used : used + count]
            _shorten(expected, count)
            used += count
    if expected:
        raise Problem("unavailable", "The answer ended before the ranges that were asked for.")


def _shorten(ranges: deque[range], count: int) -> None:
    if rest := ranges.popleft()[count:]:
        ranges.appendleft(rest)
