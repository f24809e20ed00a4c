"""Unpack a tar or zip. Entries go to files of neutral names, so no path in an archive touches the disk."""

import bz2
import errno
import functools
import gzip
import io
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from ep_context.formats import PYTORCH
from ep_context.paths import relative_path
from ep_context.payload import CHUNK_BYTES
from epcache.intake.spool import Allowance, Received, Spools
from epcache.problems import Problem
from epcache.settings import Settings

_ZIP = (b"PK\x03\x04", b"PK\x05\x06")
_COMPRESSED_TAR: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open}
_LITTER = {"__macosx", ".ds_store", "thumbs.db", "desktop.ini", "$recycle.bin", ".git"}
_MAX_PATH = 1024
_UNREADABLE = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, ValueError, RuntimeError)

Entry = tuple[str, int, IO[bytes] | None]
"""A path, a size and the content, which a folder lacks."""


def is_archive(head: bytes) -> bool:
    return head.startswith((*_ZIP, *_COMPRESSED_TAR)) or head[257:262] == b"ustar"


def is_litter(path: str) -> bool:
    return any(
        part in _LITTER or part.startswith("._") or ":zone.identifier" in part for part in path.lower().split("/")
    )


def add_file(files: dict[str, Received], path: str, file: Received) -> None:
    if files.setdefault(path, file).digest != file.digest:
        raise Problem("invalid_archive", f"The upload has two different files named {path!r}. Send each once.")


def unpack(archive: Path, head: bytes, spools: Spools, settings: Settings) -> dict[str, Received]:
    allowance = Allowance(settings, "Unpacked, the archive")
    files: dict[str, Received] = {}
    try:
        entries = _zip_entries(archive, settings) if head.startswith(_ZIP) else _tar_entries(archive, head, settings)
        for name, size, content in entries:
            # Both formats stop at the declared size, so a bomb is refused before it is inflated.
            allowance.charge(size, files=1)
            if len(name) > _MAX_PATH:
                raise ValueError(f"a path is longer than {_MAX_PATH} characters")
            path = relative_path(name)
            if content and not is_litter(path):
                add_file(files, path, spools.copy(iter(functools.partial(content.read, CHUNK_BYTES), b"")))
    except (*_UNREADABLE, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # bz2's, and a bad offset
            raise
        raise Problem(
            "invalid_archive",
            f"The archive is damaged, cut short, or not a tar or zip: {error}. Send a bare .onnx, a tar, a tar.gz "
            "or a zip.",
        ) from None
    return files


def _zip_entries(path: Path, settings: Settings) -> Iterator[Entry]:
    with _BoundedReads(io.FileIO(path), settings) as file:
        # Python's default is code page 437, but the zip commands of macOS and Linux write unmarked UTF-8.
        try:
            archive = zipfile.ZipFile(file, metadata_encoding="utf-8")
        except UnicodeDecodeError:
            raise Problem("invalid_archive", "The zip's file names are not UTF-8. Use ASCII names, or a tar.") from None
        entries = archive.infolist()
        if any(entry.filename.endswith("/data.pkl") for entry in entries) and not any(
            entry.filename.lower().endswith(".onnx") for entry in entries
        ):
            raise Problem("invalid_model", f"The file is not an ONNX model: it is {PYTORCH}.")
        for entry in entries:
            if stat.S_ISLNK(entry.external_attr >> 16):
                _refuse_link(entry.filename)
            elif entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                # zipfile inflates the other methods without any bound on memory.
                raise Problem("invalid_archive", f"{entry.filename!r} is not stored or deflated. Use plain zip or tar.")
            elif entry.filename.endswith(("/", "\\")):
                yield entry.filename, 0, None
            else:
                with archive.open(entry) as content:
                    yield entry.filename, entry.file_size, content


def _tar_entries(path: Path, head: bytes, settings: Settings) -> Iterator[Entry]:
    opener = next((each for magic, each in _COMPRESSED_TAR.items() if head.startswith(magic)), io.FileIO)
    with (
        _BoundedReads(opener(path), settings) as file,
        tarfile.open(fileobj=file, mode="r:", encoding="utf-8", errors="replace") as archive,
    ):
        for entry in archive:
            if entry.size < 0:
                raise ValueError(f"{entry.name!r} has a negative size")
            if entry.isfile() or entry.isdir():
                yield entry.name, entry.size, archive.extractfile(entry)
            else:
                _refuse_link(entry.name)
        # gzip checks its sum only at the very end.
        file.read(CHUNK_BYTES)


def _refuse_link(name: str) -> None:
    if not is_litter(name):
        raise Problem(
            "unsafe_path",
            f"The archive's entry {name!r} is a link or a device. Pack the files themselves: "
            "tar --dereference --hard-dereference.",
        )


class _BoundedReads(io.BufferedReader):
    """zipfile reads its whole list of entries at once, and tarfile a whole header, however long they claim to be."""

    def __init__(self, file: Any, settings: Settings) -> None:
        super().__init__(file)
        self._limit = max(settings.max_upload_files * 512, 2 * CHUNK_BYTES)

    def read(self, size: int | None = -1) -> bytes:
        if size is not None and size > self._limit:
            raise Problem(
                "too_large", f"The archive's headers take more than {self._limit:,} bytes (max_upload_files)."
            )
        return super().read(size)
