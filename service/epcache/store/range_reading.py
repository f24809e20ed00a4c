"""Read any number of ranges of a stored file, whose blobs are opened once."""

import contextlib
from collections.abc import Callable, Iterator

from epcache.domain.downloads import StoredPiece
from epcache.store.cache import Cache, damaged

RangeReader = Callable[[range], Iterator[bytes]]


@contextlib.contextmanager
def open_ranges(cache: Cache, file: StoredPiece) -> Iterator[RangeReader]:
    """Yield a function that streams a range of `file`. Both raise `not_found` if a blob is gone or cut short.

    No digest is checked, since the whole file never passes.
    """
    blobs = cache.store.blobs
    with contextlib.ExitStack() as stack:
        with _losing_blobs():
            readers = {
                digest: stack.enter_context(contextlib.closing(blobs.open(cache.namespace, digest)))
                for digest in file.digests()
            }

        def read(part: range) -> Iterator[bytes]:
            with _losing_blobs():
                for digest, offset, size in file.spans_of(part):
                    yield from readers[digest].chunks(offset, size)

        yield read


@contextlib.contextmanager
def _losing_blobs() -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, EOFError):
        raise damaged("a stored file is gone or cut short") from None
