"""Read a blob at its reader's pace, so that one who is slow or has stopped holds little memory."""

import time
from collections.abc import Iterable, Iterator

from ep_context.payload import CHUNK_BYTES

MIN_CHUNK_BYTES = 64 << 10
_SLOW_SECONDS = 0.25


def chunk_sizes() -> Iterator[int]:
    """Yield the size of each next chunk. It grows while chunks are taken quickly, and shrinks while they are not."""
    size = MIN_CHUNK_BYTES
    while True:
        offered_at = time.monotonic()
        yield size
        is_slow = time.monotonic() - offered_at > _SLOW_SECONDS
        # It grows gently, since a socket's buffers take the first chunks at once even if nobody reads.
        size = max(size // 2, MIN_CHUNK_BYTES) if is_slow else min(size + size // 8, CHUNK_BYTES)


def paced(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Join a stream's small pieces into chunks of at least the `chunk_sizes`."""
    sizes, batch = chunk_sizes(), []
    missing = next(sizes)
    for piece in pieces:
        batch.append(piece)
        missing -= len(piece)
        if missing <= 0:
            chunk, batch = b"".join(batch), []
            yield chunk
            missing = next(sizes)
    if batch:
        yield b"".join(batch)
