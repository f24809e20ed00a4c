"""A user's bucket as the place where results are saved."""

# ruff: noqa: D102 (`Destination` has its methods' docstrings)

import contextlib
import hashlib
import json
import posixpath
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from obstore.exceptions import GenericError, PermissionDeniedError

from epcache.config.settings import Settings
from epcache.store.blobs.buckets import Bucket, as_outage, put_stream
from epcache_base.files import chunks_of
from epcache_base.problems import Problem
from epcache_client.local.downloads import Download
from epcache_client.local.saving.destination import Change, Destination, NewFile, Transfer
from epcache_client.protocol.builds import File
from epcache_client.protocol.layout import RECORDS_FOLDER
from epcache_client.terminal import Show, counted

_CHUNK_BYTES = 1 << 20
_MAX_COPY_BYTES = 5 << 30
"""S3 copies no larger object in one request."""


class OutputBucket(Destination):
    def __init__(self, url: str, settings: Settings) -> None:
        self._url = url.rstrip("/")
        self._bucket = Bucket(self._url, instance_credentials=settings.instance_credentials)
        self._digests: dict[tuple[str, str], str] = {}

    def name_of(self, path: str) -> str:
        return f"{self._url}/{path}".rstrip("/")

    def local_path(self, path: str) -> None:
        return None

    def staged_files(self) -> list[Path]:
        return []

    def names_in(self, folder: str) -> list[str]:
        with self._asking() as store:
            try:
                listed = store.list_with_delimiter(folder or None)["objects"]
            except GenericError:
                # obstore gives a refused listing no type. Without that right, a missing object is refused too.
                self.exists(posixpath.join(folder, RECORDS_FOLDER))
                raise
            return [posixpath.basename(each["path"]) for each in listed]
        return []

    def exists(self, path: str) -> bool:
        return self._version_of(path) is not None

    def is_same_file(self, one: str, other: str) -> bool:
        return one == other

    def digest(self, path: str) -> str | None:
        if (version := self._version_of(path)) is None:
            return None
        if (path, version) not in self._digests:
            digest = hashlib.sha256()
            for chunk in self.read(path):
                digest.update(chunk)
            self._digests[path, version] = digest.hexdigest()
        return self._digests[path, version]

    def modified(self, path: str) -> float | None:
        with self._asking() as store:
            return float(store.head(path)["last_modified"].timestamp())
        return None

    def read(self, path: str) -> Generator[bytes, None, None]:
        with self._asking() as store:
            yield from map(bytes, store.get(path).stream(min_chunk_size=_CHUNK_BYTES))

    def require_writable(self, path: str) -> None:
        """Do nothing, since only the write can tell."""

    def write(self, path: str, content: bytes) -> None:
        self.upload(path, [content], len(content))

    def upload(self, path: str, chunks: Iterable[bytes], size: int) -> None:
        """Write an object, whole or not at all."""
        with as_outage():
            put_stream(self._bucket, path, chunks, size)

    def copy(self, source: str, target: str, file: File) -> None:
        """Copy the object that holds `file`."""
        if file.size > _MAX_COPY_BYTES:
            self.upload(target, _checked(self.read(source), file), file.size)
        else:
            with as_outage():
                self._bucket.uploads.copy(source, target)

    def delete(self, path: str) -> None:
        """Remove an object if it is there, or raise why it stays."""
        with self._asking() as store:
            store.delete(path)

    def remove(self, path: str) -> None:
        with contextlib.suppress(Problem):
            self.delete(path)

    def retire(self, blobs: Sequence[str]) -> None:
        """Leave them to the next save, since a reader's download can take any time."""

    def locked(self) -> contextlib.AbstractContextManager[None]:
        """Take no lock, as a bucket has none. Each result has a record of its own, so different ones do not clash."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def transfer(self, fetch: Download, show: Show) -> Iterator[Transfer]:
        transfer = _Transfer(self, fetch, show)
        try:
            yield transfer
        finally:
            with contextlib.suppress(Problem):
                transfer.clear_up()

    def _version_of(self, path: str) -> str | None:
        with self._asking() as store:
            found = store.head(path)
            return f"{found['e_tag']} {found['last_modified']}"
        return None

    @contextlib.contextmanager
    def _asking(self) -> Iterator[Any]:
        """Yield the store. The block ends quietly if the object that it asks for is not there."""
        with contextlib.suppress(FileNotFoundError), as_outage(reading=True):
            try:
                yield self._bucket.store
            except PermissionDeniedError:
                need = "epcache must list, read, write and delete there, to replace only its own files"
                raise Problem("forbidden", f"{self._url} refuses these credentials. {need}.") from None


class _Transfer:
    """A bucket changes only one object at a time, so the files of a result are first uploaded beside its record.

    One write of `NAME.switch` then makes the new version the valid one: it maps each changed path to the object that
    holds its content. It stays until all are in place, and meanwhile old and new files are never in place together.
    """

    def __init__(self, bucket: OutputBucket, fetch: Download, show: Show) -> None:
        self._bucket, self._fetch, self._show = bucket, fetch, show
        self._staged: dict[str, str] = {}
        self._records: set[str] = set()

    def stage(self, change: Change) -> None:
        self._records.add(change.record)
        if len(change.files) + len(change.removed) > 1:
            for new in change.files:
                if new.path not in self._staged:
                    self._upload(new, staged := f"{_beside(change.record, 'staged')}/{new.file.sha256}")
                    self._staged[new.path] = staged

    def switch(self, changes: Sequence[Change]) -> None:
        for new in {new.path: new for change in changes for new in change.blobs}.values():
            self._upload(new, new.path)
        for change in changes:
            journal = _beside(change.record, "switch")
            if any(new.path in self._staged for new in change.files):
                self._bucket.write(journal, self._journal(change))
                try:
                    self._apply(change)
                except (KeyboardInterrupt, SystemExit):
                    self._apply(change)  # a second signal does end it
                    self._bucket.delete(journal)
                    raise
            else:
                self._apply(change)
            if self._bucket.exists(journal):
                self._bucket.delete(journal)

    def clear_up(self) -> None:
        """Remove what this save or a killed one staged, unless an unfinished switch leads to it."""
        for record in self._records:
            if not self._bucket.exists(_beside(record, "switch")):
                for name in self._bucket.names_in(staged := _beside(record, "staged")):
                    self._bucket.remove(f"{staged}/{name}")

    def _apply(self, change: Change) -> None:
        # The first file is replaced and never missing, so a single model always loads. An index is the first to go.
        for path in (*(new.path for new in reversed(change.files[1:])), *change.removed):
            if self._bucket.exists(path):
                self._bucket.delete(path)
        for new in change.files:
            if new.path in self._staged:
                self._bucket.copy(self._staged[new.path], new.path, new.file)
            else:
                self._upload(new, new.path)

    def _journal(self, change: Change) -> bytes:
        folder = change.record.rpartition(RECORDS_FOLDER)[0]
        places = {new.path: self._staged[new.path].removeprefix(folder) for new in change.files}
        steps = {**places, **dict.fromkeys(change.removed)}
        return json.dumps({path.removeprefix(folder): place for path, place in steps.items()}, indent=2).encode()

    def _upload(self, new: NewFile, path: str) -> None:
        chunks: Iterable[bytes]
        if new.content is None:
            chunks = counted(self._fetch(new.file, 0), self._show, f"saving {new.file.name}", new.file.size)
        else:
            chunks = chunks_of(new.content, 0, new.file.size) if isinstance(new.content, Path) else [new.content]
        self._bucket.upload(path, _checked(chunks, new.file), new.file.size)


def _beside(record: str, suffix: str) -> str:
    return f"{record.removesuffix('.json')}.{suffix}"


def _checked(chunks: Iterable[bytes], file: File) -> Iterator[bytes]:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
        yield chunk
    if digest.hexdigest() != file.sha256:
        raise Problem("digest_mismatch", f"{file.name} arrived with the wrong digest, though the stored file is right.")
