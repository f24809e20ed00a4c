"""Blobs in an object store."""

import contextlib
import os
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import obstore

from ep_context import Payload
from ep_context.payload import CHUNK_BYTES
from epcache.domain.errors import Outage
from epcache.store.blobs import BlobReader, Stat, blob_path
from epcache.store.buckets import as_outage, open_bucket, put_stream, s3_endpoint


class ObjectBlobs:
    """The `Blobs` of an S3, Google or Azure bucket. Every method may raise `Outage`."""

    is_local = False

    def __init__(self, url: str, *, instance_credentials: bool) -> None:
        self._bucket = open_bucket(url, instance_credentials=instance_credentials)
        self._address = urlsplit(url)

    def put(self, namespace: str, digest: str, file: Path) -> None:
        """Upload `file`, in parts if it is large."""
        with as_outage():
            put_stream(self._bucket, _path(namespace, digest), Payload(file).chunks(), file.stat().st_size)

    def stat(self, namespace: str, digest: str) -> Stat | None:
        """Return the object's size, with its time and ETag as the stamp."""
        try:
            with as_outage(reading=True):
                found = self._bucket.head(_path(namespace, digest))
        except FileNotFoundError:
            return None
        return Stat(found["size"], f"{found['last_modified'].timestamp():.0f} {found['e_tag']}")

    def open(self, namespace: str, digest: str) -> BlobReader:
        """Return a reader that requests each span when it is read."""
        stat = self.stat(namespace, digest)
        if stat is None:
            raise FileNotFoundError(digest)
        return _ObjectReader(self._bucket, _path(namespace, digest), stat)

    def link(self, namespace: str, digest: str, file: Path) -> bool:
        """Return False: an object cannot be linked."""
        return False

    def address(self, namespace: str, digest: str, seconds: int) -> str | None:
        """Return a presigned URL."""
        with as_outage():
            return str(obstore.sign(self._bucket, "GET", _path(namespace, digest), timedelta(seconds=seconds)))

    def delete(self, namespace: str, digest: str) -> None:
        """Delete the object, if it exists."""
        with contextlib.suppress(FileNotFoundError), as_outage(reading=True):
            self._bucket.delete(_path(namespace, digest))

    def ping(self) -> None:
        """List a prefix, since HEAD cannot tell a missing object from a missing bucket."""
        with as_outage():
            self._bucket.list_with_delimiter("ping")

    def abort_unfinished(self, is_being_written: Callable[[str, str], bool]) -> bool:
        """Abort abandoned multipart uploads on S3. Google and Azure expire them by their own lifecycle rules."""
        if self._address.scheme != "s3":
            return True
        # Here, since it costs tens of megabytes and is needed only after a process has died.
        import botocore.session
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError, ClientError

        config = Config(connect_timeout=5, retries={"max_attempts": 1}, s3={"addressing_style": "path"})
        client = botocore.session.get_session().create_client(
            "s3", os.environ.get("AWS_REGION"), endpoint_url=s3_endpoint(), config=config
        )
        bucket, prefix = self._address.netloc, f"{self._address.path.strip('/')}/blobs/".lstrip("/")
        clean = True
        try:
            for page in client.get_paginator("list_multipart_uploads").paginate(Bucket=bucket, Prefix=prefix):
                for upload in page.get("Uploads", []):
                    parts = upload["Key"].removeprefix(prefix).split("/")
                    if is_being_written(parts[0], parts[-1]):
                        clean = False
                    else:
                        client.abort_multipart_upload(Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"])
        except (BotoCoreError, ClientError):
            raise Outage("The object store's list of unfinished uploads") from None
        finally:
            client.close()
        return clean


class _ObjectReader:
    def __init__(self, bucket: Any, path: str, stat: Stat) -> None:
        self.stat = stat
        self._bucket = bucket
        self._path = path

    def chunks(self, offset: int, size: int) -> Iterator[bytes]:
        if offset + size > self.stat.size:
            raise EOFError(f"the stored blob {self._path} is cut short")
        if size:
            with as_outage(reading=True):
                result = self._bucket.get(self._path, options={"range": (offset, offset + size)})
                yield from map(bytes, result.stream(min_chunk_size=CHUNK_BYTES))

    def close(self) -> None:
        self._bucket = None


def _path(namespace: str, digest: str) -> str:
    return f"blobs/{blob_path(namespace, digest)}"
