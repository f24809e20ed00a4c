"""Read the inputs in a tar or zip on this machine. No path in an archive touches the disk."""

import contextlib
import functools
import hashlib
import stat
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from epcache_base.paths import normal_path
from epcache_base.problems import Problem
from epcache_client.protocol.input_data import InputKind, is_input_file, require_few_enough

_CHUNK_BYTES = 1 << 20
_UNREADABLE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError)


def inputs_in(archive: Path, kind: InputKind | None = None) -> Iterator[tuple[str, Iterator[bytes]]]:
    """Yield the name and the bytes of each input file, and hold them to the limit of `kind`.

    Raises `invalid_archive`, `unsafe_path` or `too_large`.
    """

    def chunks(content: IO[bytes]) -> Iterator[bytes]:
        with _reading(archive):
            yield from iter(functools.partial(content.read, _CHUNK_BYTES), b"")

    with archive.open("rb") as file, _reading(archive):
        is_zip = file.read(4) in (b"PK\x03\x04", b"PK\x05\x06")  # a tar of .npz files passes zipfile's own test
        file.seek(0)
        paths = set[str]()
        for name, content in _zip_inputs(file) if is_zip else _tar_inputs(file):
            if (path := normal_path(name)) in paths:
                raise Problem("invalid_archive", f"{archive} has two files named {path!r}. Pack each once.")
            paths.add(path)
            if kind:
                require_few_enough(kind, len(paths))
            yield path, chunks(content)


@contextlib.contextmanager
def unpacked(archives: Iterable[Path]) -> Iterator[dict[str, Path]]:
    """Yield the archives' input files by digest, in a private folder that lasts for the block."""
    with tempfile.TemporaryDirectory(prefix="epcache-") as folder:
        files = {}
        for number, (_, chunks) in enumerate(each for archive in archives for each in inputs_in(archive)):
            path, digest = Path(folder, f"input-{number}"), hashlib.sha256()
            with path.open("wb") as file:
                for chunk in chunks:
                    digest.update(chunk)
                    file.write(chunk)
            files[digest.hexdigest()] = path
        yield files


def refusal_of_link(name: str) -> Problem:
    """Return the problem of an archive's entry that is neither a file nor a folder."""
    advice = "Pack the files themselves: tar --dereference --hard-dereference."
    return Problem("unsafe_path", f"The archive's entry {name!r} is a link or a device. {advice}")


def _is_input(name: str) -> bool:
    return is_input_file(name.replace("\\", "/"))


def _zip_inputs(file: IO[bytes]) -> Iterator[tuple[str, IO[bytes]]]:
    with zipfile.ZipFile(file) as archive:
        for entry in (each for each in archive.infolist() if _is_input(each.filename)):
            if stat.S_ISLNK(entry.external_attr >> 16):
                raise refusal_of_link(entry.filename)
            with archive.open(entry) as content:
                yield entry.filename, content


def _tar_inputs(file: IO[bytes]) -> Iterator[tuple[str, IO[bytes]]]:
    with tarfile.open(fileobj=file, encoding="utf-8", errors="replace") as archive:
        for entry in (each for each in archive if _is_input(each.name) and not each.isdir()):
            if not (entry.isfile() and (content := archive.extractfile(entry))):
                raise refusal_of_link(entry.name)
            yield entry.name, content


@contextlib.contextmanager
def _reading(archive: Path) -> Iterator[None]:
    try:
        yield
    except _UNREADABLE as error:
        cause = str(error).partition("\n")[0].rstrip(":")
        raise Problem("invalid_archive", f"{archive} is not an .npz, nor a whole tar or zip: {cause}.") from None
