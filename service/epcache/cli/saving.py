"""Write a result's files into a folder or a bucket. Each appears whole and checked, or not at all."""

import hashlib
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Protocol

from ep_context.files import write_chunks
from epcache.app.backend import CacheBackend
from epcache.config.settings import Settings
from epcache.domain.errors import Problem
from epcache_client.api import with_deltas
from epcache_client.bundle_saving import save_bundle
from epcache_client.leftovers import remove_leftovers
from epcache_client.paths import relative_path, require_portable
from epcache_client.replacing import scratch_folder
from epcache_client.terminal import Show, counted
from epcache_client.transfers import Download
from epcache_client.wire import CompileResult, File


class Destination(Protocol):
    def check(self, path: PurePosixPath, originals: Collection[Path]) -> None:
        """Raise `invalid_request` if `path` is known not to be writable, or is one of the source's `originals`."""

    def write(self, path: PurePosixPath, chunks: Iterable[bytes], size: int) -> None:
        """Write a file, whole or not at all."""

    def write_bundle(self, folder: PurePosixPath, files: Sequence[File], fetch: Download, show: Show) -> None:
        """Download, verify and write the files of a bundle. Its index, which is the first of them, goes last."""

    def name_of(self, path: PurePosixPath) -> str:
        """Return `path` as it is shown to the user."""

    def seeds(self, folder: PurePosixPath) -> list[list[Path]]:
        """Return the places on this machine that may hold bytes of what is to be saved in `folder`."""


def open_destination(output: str, settings: Settings) -> Destination:
    """Return the bucket or the folder that `output` names."""
    return _Bucket(output, settings) if "://" in output else _Folder(Path(output))


def write_whole(file: Path, chunks: Iterable[bytes]) -> None:
    """Write a file, whole or not at all, and remove what killed commands left beside it."""
    remove_leftovers(file.parent)
    with scratch_folder(file.parent) as scratch:
        digest = write_chunks(scratch / "file", chunks)
        (scratch / "file").replace(file)
    remove_leftovers(file.parent, [digest])


class _Folder:
    def __init__(self, root: Path) -> None:
        self._root = root

    def check(self, path: PurePosixPath, originals: Collection[Path]) -> None:
        file = self._root / path
        if Path(os.path.realpath(file)) in originals:
            detail = f"The result would replace its own source, {file}. Choose another -o or name."
            raise Problem("invalid_request", detail)
        existing = next(folder for folder in file.absolute().parents if folder.exists())
        if file.is_dir() or not existing.is_dir():
            obstacle = file if file.is_dir() else existing
            raise Problem("invalid_request", f"{file} cannot be written: {obstacle} is in the way.")

    def write(self, path: PurePosixPath, chunks: Iterable[bytes], size: int) -> None:
        file = self._root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        write_whole(file, chunks)

    def write_bundle(self, folder: PurePosixPath, files: Sequence[File], fetch: Download, show: Show) -> None:
        save_bundle(files, self._root / folder, fetch, show)

    def name_of(self, path: PurePosixPath) -> str:
        return str(self._root / path)

    def seeds(self, folder: PurePosixPath) -> list[list[Path]]:
        # A matrix has the other targets' results beside the folder.
        return [[self._root / folder], [self._root]] if folder.parts else [[self._root]]


class _Bucket:
    def __init__(self, url: str, settings: Settings) -> None:
        from epcache.store import buckets

        self._url = url.rstrip("/")
        self._buckets = buckets
        self._bucket = buckets.Bucket(self._url, instance_credentials=settings.instance_credentials)

    def check(self, path: PurePosixPath, originals: Collection[Path]) -> None:
        """Do nothing: the right to write need not come with a right to read, so only the write can tell."""

    def write(self, path: PurePosixPath, chunks: Iterable[bytes], size: int) -> None:
        with self._buckets.as_outage():
            self._buckets.put_stream(self._bucket, str(path), chunks, size)

    def write_bundle(self, folder: PurePosixPath, files: Sequence[File], fetch: Download, show: Show) -> None:
        require_portable(file.name for file in files)
        for file in reversed(files):
            chunks = counted(fetch(file, 0), show, f"saving {file.name}", file.size)
            self.write(folder / relative_path(file.name), _checked(chunks, file), file.size)

    def name_of(self, path: PurePosixPath) -> str:
        return "/".join([self._url, *path.parts])

    def seeds(self, folder: PurePosixPath) -> list[list[Path]]:
        return []


def save(
    backend: CacheBackend, result: CompileResult, destination: Destination, folder: PurePosixPath, show: Show
) -> None:
    """Download and verify a result's files. The model goes last, so a failure leaves an earlier result usable."""
    require_portable(file.name for file in result.files)
    for file in result.files:
        if PurePosixPath(file.name).name != file.name or file.name == "..":
            raise Problem("unsafe_path", f"The result names a file {file.name!r}, which is outside the folder.")

    def write(fetch: Download) -> None:
        for file in reversed(result.files):
            chunks = counted(fetch(file, 0), show, f"saving {file.name}", file.size)
            destination.write(folder / file.name, _checked(chunks, file), file.size)

    try:
        with_deltas(backend, lambda: destination.seeds(folder), write)
    except Problem as problem:
        if problem.code == "digest_mismatch":
            backend.check(result.key)
        raise


def _checked(chunks: Iterable[bytes], file: File) -> Iterator[bytes]:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
        yield chunk
    if digest.hexdigest() != file.sha256:
        raise Problem("digest_mismatch", f"{file.name} arrived with the wrong digest, though the stored file is right.")
