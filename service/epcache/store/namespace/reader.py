"""Find a download in the store, and read it so that a wrong file never comes out whole."""

import contextlib
import hashlib
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import TypeVar, get_args
from urllib.parse import parse_qs, unquote, urlsplit

from pydantic import ValidationError

from epcache.domain.bundle_results import BundleContents
from epcache.domain.downloads import Download, Form, StoredPiece, blob_download, form_download
from epcache.domain.results import disproved
from epcache.store.blobs.blob_store import BlobReader, FileSpan
from epcache.store.index import holds
from epcache.store.namespace.artifacts import DamagedError
from epcache.store.namespace.cache import Cache, damaged
from epcache_base.problems import Problem
from epcache_client.protocol.manifest import Manifest

_ADDRESS_SECONDS = 600
_REDIRECT_HOLD_SECONDS = 3600


_Chunk = TypeVar("_Chunk")
_Read = Callable[[BlobReader, int, int], Iterator[_Chunk]]
RangeReader = Callable[[range], Iterator[bytes]]
_OF_KEY = "WHERE namespace = :namespace AND key = :key"


def read(cache: Cache, download: Download, part: range) -> contextlib.AbstractContextManager[Iterator[bytes]]:
    """Yield the chunks of the byte range `part` of a download. Raises `not_found` if it is gone or damaged.

    Every blob is opened or held first, so that no deletion can take one away half way.
    """
    return _opened(cache, download, part, _read_chunks)


def read_to_send(
    cache: Cache, download: Download, part: range
) -> contextlib.AbstractContextManager[Iterator[bytes | FileSpan]]:
    """Do as `read` does, but leave in their files the bytes that need no hashing. They stay open for the block."""
    return _opened(cache, download, part, lambda reader, offset, size: reader.spans(offset, size))


def _read_chunks(reader: BlobReader, offset: int, size: int) -> Iterator[bytes]:
    return reader.chunks(offset, size)


@contextlib.contextmanager
def _opened(
    cache: Cache, download: Download, part: range, read_span: _Read[_Chunk]
) -> Iterator[Iterator[bytes | _Chunk]]:
    store = cache.store
    with contextlib.ExitStack() as stack:
        if not store.blobs.is_local:
            store.hold(cache.namespace, stack.enter_context(store.task()), download.digests())
        try:
            readers = {
                digest: stack.enter_context(contextlib.closing(store.blobs.open(cache.namespace, digest)))
                for digest in download.digests()
            }
        except FileNotFoundError:
            raise Problem("not_found", "The artifact has just been replaced or evicted. Ask for it again.") from None
        yield stack.enter_context(contextlib.closing(_chunks(cache, download, readers, part, read_span)))


def presigned_address(cache: Cache, download: Download) -> str | None:
    """Return an object store's URL to redirect a download to, and hold its blob; None if it must be streamed."""
    if not (cache.settings.redirect_downloads and download.is_one_blob):
        return None
    if address := cache.store.blobs.address(cache.namespace, download.etag, _ADDRESS_SECONDS):
        cache.files.hold_for(holds.REDIRECT, download.etag, _REDIRECT_HOLD_SECONDS)
    return address


def _chunks(
    cache: Cache, download: Download, readers: Mapping[str, BlobReader], part: range, read_span: _Read[_Chunk]
) -> Generator[bytes | _Chunk, None, None]:
    position = 0
    for piece in download.pieces:
        within = _overlap(part, position, len(piece))
        position += len(piece)
        if isinstance(piece, bytes):
            if within:
                yield piece[within.start : within.stop]
            continue
        blobs = tuple((digest, readers[digest].stat) for digest in piece.digests())
        sent = (piece.sha256, blobs)
        is_verified = cache.files.remembers(sent) or all(map(cache.files.remembers, blobs))
        try:
            if len(within) == len(piece) and not is_verified:
                yield from _checked(_spans(piece, readers, within, _read_chunks), len(piece), piece.sha256)
                cache.files.remember(sent)
            else:
                yield from _spans(piece, readers, within, read_span)
        except (EOFError, FileNotFoundError, DamagedError):
            for digest in piece.digests():
                cache.files.find_damage(digest, rehash=True)
            raise damaged("a stored file is no longer what it was") from None


def _spans(
    piece: StoredPiece, readers: Mapping[str, BlobReader], part: range, read_span: _Read[_Chunk]
) -> Iterator[_Chunk]:
    position = 0
    for digest, offset, size in piece.spans:
        if within := _overlap(part, position, size):
            yield from read_span(readers[digest], offset + within.start, len(within))
        position += size


def _checked(chunks: Iterator[bytes], size: int, expected: str) -> Iterator[bytes]:
    """Pass the chunks on, but the last only once the digest is known to be right."""
    digest, last = hashlib.sha256(), b""
    for chunk in chunks:
        digest.update(chunk)
        if (size := size - len(chunk)) > 0:
            yield chunk
        else:
            last = chunk
    if digest.hexdigest() != expected:
        raise DamagedError
    yield last


def _overlap(part: range, position: int, size: int) -> range:
    return range(max(part.start - position, 0), min(part.stop - position, size))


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


def file_at(cache: Cache, url: str, sha256: str) -> Download:
    """Return the stored file at `url`, as its own route would. Raises `disproved`, and `not_found` for another digest.

    A digest alone would not do: a token that may read may not read every upload.
    """
    try:
        found = _find(cache, url)
    except (ValidationError, ValueError):
        found = None
    if not (found and found.etag == sha256):
        raise Problem("not_found", f"No stored file with this digest is at {url!r}. Give a `url` from a result.")
    return found


def _find(cache: Cache, url: str) -> Download | None:
    parts, database = urlsplit(url), cache.store.database
    match unquote(parts.path).split("/") if "\0" not in unquote(url) else []:
        case ["", "v1", "artifacts", key, form, name] if form in get_args(Form):
            if row := database.row(f"SELECT manifest FROM artifacts {_OF_KEY}", namespace=cache.namespace, key=key):
                manifest = Manifest.model_validate_json(row[0])
                if manifest.disproved:
                    raise disproved(key, manifest.disproofs[-1])
                return form_download(manifest, form, name)
        case ["", "v1", "bundles", key, "files", *path]:
            row = database.row(f"SELECT contents FROM bundles {_OF_KEY}", namespace=cache.namespace, key=key)
            files = BundleContents.model_validate_json(row[0]).files if row and row[0] else []
            return next((blob_download(file) for file in files if file.name == "/".join(path)), None)
        case ["", "v1", "sources", digest]:
            sources = cache.models.get(parse_qs(parts.query).get("model", [""])[0]).files
            return next((blob_download(file) for file in sources if file.sha256 == digest), None)
    return None
