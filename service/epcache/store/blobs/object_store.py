"""Blobs in an object store."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import obstore
from obstore.exceptions import BaseError

from ep_context import Payload
from epcache.domain.errors import Outage
from epcache.store.blobs.blob_store import MIN_CHUNK_BYTES, BlobReader, Stat, blob_path, paced
from epcache.store.blobs.buckets import Bucket, as_outage, cause_of, put_stream
from epcache.store.watchdog import Watchdog

_OWNER = "index-id"

logger = logging.getLogger("epcache")


class ObjectBlobs:
    """The `Blobs` of an S3, Google or Azure bucket. Every method may raise `Outage`, and does if the store freezes."""

    is_local = False

    def __init__(self, url: str, *, instance_credentials: bool, public_endpoint: str | None = None) -> None:
        self._bucket = Bucket(url, instance_credentials=instance_credentials)
        self._store = self._bucket.store
        self._signer = self._bucket.signer_for(public_endpoint) if public_endpoint else self._store
        self._address = urlsplit(url)
        self._watchdog = Watchdog("The object store", self._probe)
        self._changes: list[tuple[str, str]] = []
        self._has_failed_to_sign = False
        self.require_owner: Callable[..., None] = lambda afresh: None
        """Raises unless this process's index may change the store. Before anything is removed, it is asked `afresh`."""

    @property
    def is_frozen(self) -> bool:
        return self._watchdog.is_frozen

    def put(self, namespace: str, digest: str, file: Path) -> None:
        """Upload `file`, in parts if it is large."""
        self.require_owner(afresh=False)
        path, size, is_over = _path(namespace, digest), file.stat().st_size, threading.Event()

        def chunks() -> Iterator[bytes]:
            for chunk in Payload(file).chunks():
                if is_over.is_set():  # the caller has given up
                    raise Outage("The object store")
                yield chunk

        try:
            with as_outage():
                self._change("put", path, lambda: put_stream(self._bucket, path, chunks(), size))
        finally:
            is_over.set()

    def stat(self, namespace: str, digest: str) -> Stat | None:
        """Return the object's size, with its time and ETag as the stamp."""
        try:
            with as_outage(reading=True):
                found = self._watchdog.call(lambda: self._store.head(_path(namespace, digest)))
        except FileNotFoundError:
            return None
        return Stat(found["size"], f"{found['last_modified'].timestamp():.0f} {found['e_tag']}")

    def open(self, namespace: str, digest: str) -> BlobReader:
        """Return a reader that requests each span when it is read."""
        stat = self.stat(namespace, digest)
        if stat is None:
            raise FileNotFoundError(digest)
        return _ObjectReader(self._store, self._watchdog, _path(namespace, digest), stat)

    def link(self, namespace: str, digest: str, file: Path) -> bool:
        """Return False: an object cannot be linked."""
        return False

    def address(self, namespace: str, digest: str, seconds: int) -> str | None:
        """Return a presigned URL, or None if the credentials cannot sign one, as Azure's SAS keys cannot."""
        path, lifetime = _path(namespace, digest), timedelta(seconds=seconds)
        try:
            return str(
                self._watchdog.call(lambda: obstore.sign(self._signer, "GET", path, lifetime), may_be_local=True)
            )
        except BaseError as error:
            if not self._has_failed_to_sign:
                logger.warning("Downloads pass through the server, as no address can be signed: %s", cause_of(error))
            self._has_failed_to_sign = True
            return None

    def delete(self, namespace: str, digest: str) -> None:
        """Delete the object, if it exists."""
        self.require_owner(afresh=True)
        path = _path(namespace, digest)
        with contextlib.suppress(FileNotFoundError), as_outage(reading=True):
            self._change("delete", path, lambda: self._store.delete(path))

    def ping(self) -> None:
        """List a prefix, since HEAD cannot tell a missing object from a missing bucket."""
        with as_outage():
            self._watchdog.call(lambda: self._store.list_with_delimiter("ping"))
        self.require_owner(afresh=False)

    def read_owner(self) -> str | None:
        """Return the name of the index that the store belongs to, if it has one."""
        try:
            with as_outage(reading=True):
                return self._watchdog.call(lambda: bytes(self._store.get(_OWNER).bytes())).decode(errors="replace")
        except FileNotFoundError:
            return None

    def write_owner(self, name: str) -> None:
        """Name the index that the store belongs to."""
        with as_outage():
            self._watchdog.call(lambda: self._store.put(_OWNER, name.encode()))

    def has_blobs(self) -> bool:
        """Return whether there is any blob, of any index."""
        with as_outage():
            return bool(self._watchdog.call(lambda: next(iter(self._store.list("blobs", chunk_size=1)), None)))

    def abort_unfinished(self, is_being_written: Callable[[str, str], bool]) -> bool:
        """Abort abandoned multipart uploads on S3. Google and Azure expire them by their own lifecycle rules."""
        self.require_owner(afresh=True)
        return not self._bucket.is_s3 or self._watchdog.call(lambda: self._abort_unfinished(is_being_written))

    def _abort_unfinished(self, is_being_written: Callable[[str, str], bool]) -> bool:
        from botocore.exceptions import BotoCoreError, ClientError

        bucket, prefix = self._address.netloc, f"{self._address.path.strip('/')}/blobs/".lstrip("/")
        clean = True
        try:
            with contextlib.closing(self._bucket.botocore_client()) as client:
                for upload in _unfinished(client, bucket, prefix):
                    parts = upload["Key"].removeprefix(prefix).split("/")
                    if is_being_written(parts[0], parts[-1]):
                        clean = False
                        continue
                    with contextlib.suppress(client.exceptions.NoSuchUpload):  # another process was first
                        client.abort_multipart_upload(Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"])
        except (BotoCoreError, ClientError):
            raise Outage("The object store's list of unfinished uploads") from None
        return clean

    def _change(self, kind: str, path: str, action: Callable[[], None]) -> None:
        """Put or delete. One that was given up may still take effect, so its opposite is refused until it has ended."""
        if any(each_path == path and each_kind != kind for each_kind, each_path in self._changes.copy()):
            raise Outage("The object store")

        def recorded() -> None:
            self._changes.append((kind, path))
            try:
                action()
            finally:
                self._changes.remove((kind, path))

        self._watchdog.call(recorded)

    def _probe(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._bucket.probes.head("ping")


class _ObjectReader:
    def __init__(self, store: Any, watchdog: Watchdog, path: str, stat: Stat) -> None:
        self.stat = stat
        self._store = store
        self._watchdog = watchdog
        self._path = path

    def chunks(self, offset: int, size: int) -> Iterator[bytes]:
        if offset + size > self.stat.size:
            raise EOFError(f"the stored blob {self._path} is cut short")
        if size:
            with as_outage(reading=True):
                options = {"range": (offset, offset + size)}
                result = self._watchdog.call(lambda: self._store.get(self._path, options=options))
                stream = paced(result.stream(min_chunk_size=MIN_CHUNK_BYTES))
                while chunk := self._watchdog.call(lambda: next(stream, b""), may_be_local=True):
                    yield chunk

    spans = chunks

    def close(self) -> None:
        self._store = None


def _unfinished(client: Any, bucket: str, prefix: str) -> list[dict[str, Any]]:
    def listed(**narrowing: str) -> list[dict[str, Any]]:
        pages = client.get_paginator("list_multipart_uploads").paginate(Bucket=bucket, **narrowing)
        return [each for page in pages for each in page.get("Uploads", []) if each["Key"].startswith(prefix)]

    # MinIO takes a prefix for a whole key, and so lists nothing under one.
    return listed(Prefix=prefix) or listed()


def _path(namespace: str, digest: str) -> str:
    return f"blobs/{blob_path(namespace, digest)}"
