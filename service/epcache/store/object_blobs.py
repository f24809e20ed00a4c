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
from epcache.store.buckets import open_bucket, put_stream, reaching, s3_endpoint


class ObjectBlobs:
    is_local = False

    def __init__(self, url: str, *, instance_credentials: bool) -> None:
        self._bucket = open_bucket(url, instance_credentials=instance_credentials)
        self._address = urlsplit(url)

    def put(self, namespace: str, digest: str, file: Path) -> None:
        with reaching():
            put_stream(self._bucket, _path(namespace, digest), Payload(file).chunks(), file.stat().st_size)

    def stat(self, namespace: str, digest: str) -> Stat | None:
        try:
            with reaching(reading=True):
                found = self._bucket.head(_path(namespace, digest))
        except FileNotFoundError:
            return None
        return Stat(found["size"], f"{found['last_modified'].timestamp():.0f} {found['e_tag']}")

    def open(self, namespace: str, digest: str) -> BlobReader:
        if (stat := self.stat(namespace, digest)) is None:
            raise FileNotFoundError(digest)
        return _ObjectReader(self._bucket, _path(namespace, digest), stat)

    def link(self, namespace: str, digest: str, file: Path) -> bool:
        return False

    def address(self, namespace: str, digest: str, seconds: int) -> str | None:
        with reaching():
            return str(obstore.sign(self._bucket, "GET", _path(namespace, digest), timedelta(seconds=seconds)))

    def delete(self, namespace: str, digest: str) -> None:
        with contextlib.suppress(FileNotFoundError), reaching(reading=True):
            self._bucket.delete(_path(namespace, digest))

    def ping(self) -> None:
        # A listing, since HEAD cannot tell a missing object from a missing bucket.
        with reaching():
            self._bucket.list_with_delimiter("ping")

    def abort_unfinished(self, is_being_written: Callable[[str, str], bool]) -> bool:
        """Only S3 keeps them for ever. Google and Azure are left to their own lifecycle rules."""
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
        bucket, prefix, clean = self._address.netloc, f"{self._address.path.strip('/')}/blobs/".lstrip("/"), True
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
            with reaching(reading=True):
                result = self._bucket.get(self._path, options={"range": (offset, offset + size)})
                yield from map(bytes, result.stream(min_chunk_size=CHUNK_BYTES))

    def close(self) -> None:
        self._bucket = None


def _path(namespace: str, digest: str) -> str:
    return f"blobs/{blob_path(namespace, digest)}"
