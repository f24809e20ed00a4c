"""Unpack a tar or zip. Entries go to files of neutral names, so no path in an archive touches the disk."""

import bz2
import contextlib
import errno
import functools
import gzip
import io
import posixpath
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from ep_context.formats import PYTORCH
from ep_context.payload import CHUNK_BYTES
from epcache.uploads.spool import SpooledFile, Spools, UploadLimits
from epcache_base.paths import normal_path, require_portable
from epcache_base.problems import Problem
from epcache_client.local.input_archives import refusal_of_link
from epcache_client.protocol.layout import is_junk, without

_ZIP = (b"PK\x03\x04", b"PK\x05\x06")
_COMPRESSED_TAR: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open}
_ALWAYS_UNPACKED_BYTES = 16 << 20
_MAX_PATH = 1024
_MAX_TAR_HEADER = 256 << 10
_ZIP_UTF8 = 0x800
_UNREADABLE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, LookupError)

Entry = tuple[str, int, IO[bytes] | None]
"""A path, a size and the content, which a folder lacks."""


def is_archive(head: bytes) -> bool:
    """Return whether a file that starts with these bytes is a zip or a tar."""
    return head.startswith((*_ZIP, *_COMPRESSED_TAR)) or head[257:262] == b"ustar"


def add_file(files: dict[str, SpooledFile], path: str, file: SpooledFile) -> None:
    """Add `file` to `files`. Raises `invalid_archive` if a different file already has that path."""
    if files.setdefault(path, file).digest != file.digest:
        raise Problem("invalid_archive", f"The upload has two different files named {path!r}. Send each once.")


class Archive:
    """The files of a tar or zip. What would make it much larger than it was sent is unpacked only on request."""

    def __init__(self, file: SpooledFile, spools: Spools, limits: UploadLimits, omit: Sequence[str] = ()) -> None:
        """List the archive. Raises `invalid_archive`, `unsafe_path`, or `too_large` past the `limits`.

        A path that the caller will `omit` need not be safe on Windows.
        """
        self.files: dict[str, SpooledFile] = {}
        self.packed: set[str] = set()
        """The paths that are not unpacked yet."""
        self._file = file
        self._spools = spools
        self._max_files = limits.max_files
        allowance = _ALWAYS_UNPACKED_BYTES + 2 * file.size
        with self._entries() as entries:
            for name, size, content in entries:
                # Both formats stop at the declared size, so a bomb is refused before it is inflated.
                limits.charge(size, files=1)
                if len(name) > _MAX_PATH:
                    raise ValueError(f"a path is longer than {_MAX_PATH} characters")
                if not content or is_junk(path := normal_path(name)):
                    continue
                if size > allowance:
                    self.packed.add(path)
                else:
                    allowance -= size
                    self._copy(path, size, content)
        require_portable(without(dict.fromkeys(self.paths), omit))

    @property
    def paths(self) -> list[str]:
        return [*self.files, *sorted(self.packed - self.files.keys())]

    def unpack(self, paths: Iterable[str]) -> dict[str, SpooledFile]:
        """Return the files at these paths. Raises `invalid_archive`."""
        asked = list(paths)
        if wanted := self.packed.intersection(asked):
            with self._entries() as entries:
                for name, size, content in entries:
                    if content and (path := normal_path(name)) in wanted:
                        self._copy(path, size, content)
            self.packed -= wanted
        return {path: self.files[path] for path in asked}

    def _copy(self, path: str, size: int, content: IO[bytes]) -> None:
        self._spools.reserve(size)
        add_file(self.files, path, self._spools.copy(iter(functools.partial(content.read, CHUNK_BYTES), b"")))

    @contextlib.contextmanager
    def _entries(self) -> Iterator[Iterator[Entry]]:
        path, head = self._file.path, self._file.head
        try:
            yield _zip_entries(path, self._max_files) if head.startswith(_ZIP) else _tar_entries(path, head)
        except (*_UNREADABLE, OSError) as error:
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # damage or a bad offset
                raise
            cause = f"The archive is damaged, cut short, or not a tar or zip: {error}."
            raise Problem("invalid_archive", f"{cause} Send a bare .onnx, a tar, a tar.gz or a zip.") from None


def unpack(file: SpooledFile, spools: Spools, limits: UploadLimits, omit: Sequence[str] = ()) -> dict[str, SpooledFile]:
    """Return all of an archive's files by path. Raises as `Archive` does."""
    archive = Archive(file, spools, limits, omit)
    return archive.unpack(archive.paths)


def _zip_entries(path: Path, max_files: int) -> Iterator[Entry]:
    with _BoundedReads(io.FileIO(path)) as file:
        with file.at_most(max(max_files * 512, 2 * CHUNK_BYTES)):
            archive = zipfile.ZipFile(file, metadata_encoding="latin-1")
        entries = [(_zip_name(entry), entry) for entry in archive.infolist()]
        suffixes = {posixpath.basename(name).lower().rpartition(".")[2] for name, _ in entries}
        if "onnx" not in suffixes and any(name.endswith("/data.pkl") for name, _ in entries):
            raise Problem("invalid_model", f"The file is not an ONNX model: it is {PYTORCH}.")
        for name, entry in entries:
            if stat.S_ISLNK(entry.external_attr >> 16):
                _refuse_link(name)
            elif name.endswith(("/", "\\")):
                yield name, 0, None
            elif entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                # zipfile lacks Deflate64, and inflates the others without any bound on memory.
                raise Problem("invalid_archive", f"The zip's entry {name!r} is not stored or deflated. Send a tar.")
            else:
                with archive.open(entry) as content:
                    yield name, entry.file_size, content


def _zip_name(entry: zipfile.ZipInfo) -> str:
    """Decode a name as UTF-8, which macOS writes without marking it. Names in older code pages lose their accents."""
    marked = entry.flag_bits & _ZIP_UTF8
    return entry.orig_filename if marked else entry.orig_filename.encode("latin-1").decode(errors="replace")


def _tar_entries(path: Path, head: bytes) -> Iterator[Entry]:
    opener = next((each for magic, each in _COMPRESSED_TAR.items() if head.startswith(magic)), io.FileIO)
    with _BoundedReads(opener(path)) as file:
        with file.at_most(_MAX_TAR_HEADER):
            archive = tarfile.TarFile(fileobj=file, encoding="utf-8", errors="replace")
        while True:
            with file.at_most(_MAX_TAR_HEADER):
                entry = archive.next()
            if entry is None:
                break
            # tarfile would keep every header.
            archive.members, archive.pax_headers = [], {}  # type: ignore[attr-defined]
            if entry.size < 0:
                raise ValueError(f"{entry.name!r} has a negative size")
            if entry.isfile() or entry.isdir():
                yield entry.name, entry.size, archive.extractfile(entry)
            else:
                _refuse_link(entry.name)
        # gzip checks its sum only at the very end.
        file.read(CHUNK_BYTES)


def _refuse_link(name: str) -> None:
    if not is_junk(name):
        raise refusal_of_link(name)


class _BoundedReads(io.BufferedReader):
    """zipfile reads its whole list of entries into memory, and tarfile a whole header, however long they are."""

    _left = _limit = float("inf")

    @contextlib.contextmanager
    def at_most(self, limit: int) -> Iterator[None]:
        self._left = self._limit = limit
        yield
        self._left = float("inf")

    def read(self, size: int | None = -1) -> bytes:
        self._left -= max(size or 0, 0)
        if self._left < 0:
            raise Problem("too_large", f"The archive's headers take more than {self._limit:,} bytes. Pack fewer files.")
        return super().read(size)
