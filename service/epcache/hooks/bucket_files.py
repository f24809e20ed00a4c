"""A version's files in an S3 bucket. Only what lies under the operator's prefixes is read."""

import contextlib
import functools
import posixpath
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any

from obstore.exceptions import BaseError, InvalidPathError, PermissionDeniedError, UnauthenticatedError

from ep_context.payload import CHUNK_BYTES
from epcache.config.settings import Settings
from epcache.hooks.registry import RemoteFile
from epcache.hooks.remote import quoted
from epcache.store.blobs.buckets import Bucket, as_outage
from epcache_base.problems import Problem

_MAX_SHOWN = 200


def bucket_of(uri: str, settings: Settings) -> Any:
    """Return the bucket that an `s3://` address is in, without contacting it. Raises `invalid_settings`."""
    return Bucket(f"s3://{uri.split('/')[2]}", instance_credentials=settings.instance_credentials).store


def allowed_key(uri: str, prefixes: Sequence[str]) -> str:
    """Return the key in an untrusted `s3://` address. Raises `forbidden_origin` or `unsafe_path`."""
    if not any(f"{uri}/".startswith(f"{prefix}/") for prefix in prefixes):
        advice = "If that is to be trusted, add its folder to the hook's artifact_prefixes."
        raise Problem("forbidden_origin", f"The version's files are at {uri[:_MAX_SHOWN]!r}. {advice}")
    key = uri.removeprefix("s3://").partition("/")[2].removesuffix("/")
    quoted(key)  # refuses one that could leave the prefix
    return key


def bucket_files(uri: str, prefixes: Sequence[str], settings: Settings) -> dict[str, RemoteFile]:
    """Return the files under `uri` by path, or the one file that it names. Raises as `allowed_key` does."""
    root, bucket = allowed_key(uri, prefixes), bucket_of(uri, settings)
    sizes: dict[str, int] = {}
    with _as_problem(uri):
        for page in bucket.list(root):
            inside = (each for each in page if each["path"].startswith(f"{root}/"))
            sizes |= {each["path"].removeprefix(f"{root}/"): each["size"] for each in inside}
            if len(sizes) > (limit := settings.max_upload_files):
                raise Problem("too_large", f"The version has more than {limit:,} files (max_upload_files).")
    if not sizes:
        return {posixpath.basename(root): RemoteFile(functools.partial(_chunks, bucket, root, uri))}
    # Some tools mark a folder with an empty object, which is listed under the folder's name.
    folders = {str(folder) for path in sizes for folder in PurePosixPath(path).parents}
    return {
        path: RemoteFile(functools.partial(_chunks, bucket, f"{root}/{path}", uri) if size else lambda: iter(()))
        for path, size in sizes.items()
        if size or path not in folders
    }


def _chunks(bucket: Any, key: str, uri: str) -> Iterator[bytes]:
    with _as_problem(uri):
        yield from map(bytes, bucket.get(key).stream(min_chunk_size=CHUNK_BYTES))


@contextlib.contextmanager
def _as_problem(uri: str) -> Iterator[None]:
    """Raise what a retry would not mend as a final problem, and the rest as an outage."""
    shown = repr(uri[:_MAX_SHOWN])
    with as_outage():
        try:
            yield
        except (InvalidPathError, ValueError):
            raise Problem("unsafe_path", f"A key at {shown} is not a plain path. Rename it.") from None
        except (BaseError, FileNotFoundError) as error:
            # obstore gives a failed listing no class of its own.
            cause = str(error).partition("\n")[0]
            if isinstance(error, PermissionDeniedError | UnauthenticatedError) or "status code: 403" in cause:
                advice = "Let the server's AWS credentials list and read there."
                raise Problem("upstream_refused", f"The object store refuses access to {shown}. {advice}") from None
            if isinstance(error, FileNotFoundError) or "status code: 404" in cause:
                advice = "Check that the files are still there, and that the server has MLflow's S3 endpoint."
                raise Problem("not_found", f"The object store has nothing at {shown}. {advice}") from None
            raise
