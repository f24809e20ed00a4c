"""Object stores, through obstore. Their endpoints and keys come from its usual environment variables."""

import contextlib
import logging
import os
import re
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any

from obstore.exceptions import BaseError, PermissionDeniedError, UnauthenticatedError
from obstore.store import from_url

from epcache.domain.errors import Outage, Problem

_PART_BYTES = 5 << 20
_PARTS_IN_FLIGHT = 4
_MAX_PARTS = 10_000
# With none of these, obstore would ask the cloud's metadata service, which nobody configured.
_CREDENTIALS = {
    "s3": (
        "AWS_ACCESS_KEY_ID",
        "AWS_WEB_IDENTITY_TOKEN_FILE",
        "AWS_CONTAINER_CREDENTIALS_FULL_URI",
        "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    ),
    "gs": ("GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_KEY", "GOOGLE_APPLICATION_CREDENTIALS"),
    "az": ("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_SAS_KEY", "AZURE_CLIENT_SECRET", "AZURE_FEDERATED_TOKEN_FILE"),
}
# obstore takes some of those only together with another, and otherwise falls back in the same way.
_COMPANIONS = {
    "AWS_WEB_IDENTITY_TOKEN_FILE": ("AWS_ROLE_ARN",),
    "AWS_CONTAINER_CREDENTIALS_FULL_URI": ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",),
    "AZURE_CLIENT_SECRET": ("AZURE_CLIENT_ID", "AZURE_TENANT_ID"),
    "AZURE_FEDERATED_TOKEN_FILE": ("AZURE_CLIENT_ID", "AZURE_TENANT_ID"),
}

logger = logging.getLogger("epcache")


def s3_endpoint() -> str | None:
    """Return the S3 endpoint that the environment sets, if it sets one."""
    return next(filter(None, map(os.environ.get, ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"))), None)


def _require_credentials(url: str, *, instance_credentials: bool) -> None:
    address = re.fullmatch(r"(s3|gs|az)://[\w.-]+(/[^?#]*)?", url)
    if not address:
        raise Problem("invalid_settings", "An object store's address is s3://, gs:// or az://, then BUCKET/PREFIX.")
    choices = [(name, *_COMPANIONS.get(name, ())) for name in _CREDENTIALS[address[1]]]
    if not (instance_credentials or any(all(map(os.environ.get, names)) for names in choices)):
        raise Problem(
            "invalid_settings",
            f"There are no credentials for {url}. Set {'; or '.join(map(' with '.join, choices))}. To use the cloud "
            "machine's own, set instance_credentials.",
        )


def open_bucket(url: str, *, instance_credentials: bool) -> Any:
    """Return obstore's store for `url`, without contacting it. Raises `invalid_settings`."""
    _require_credentials(url, instance_credentials=instance_credentials)
    client: Any = {"connect_timeout": "5s", "read_timeout": "30s", "timeout": timedelta(days=1)}
    if url.startswith("s3:") and (endpoint := s3_endpoint()):
        # obstore panics on any other.
        if not re.fullmatch(r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?(/[\w./-]*)?", endpoint, re.ASCII):
            raise Problem("invalid_settings", "AWS_ENDPOINT_URL is http://HOST:PORT or https://HOST.")
        client["allow_http"] = endpoint.startswith("http:")
    try:
        # Few retries, so that a request learns of an outage at once. Jobs and clients wait it out themselves.
        return from_url(url, client_options=client, retry_config={"max_retries": 2})
    except (BaseError, ValueError) as error:
        raise Problem("invalid_settings", f"The object store {url} cannot be used: {_cause(error)}") from None


def put_stream(bucket: Any, path: str, chunks: Iterable[bytes], size: int) -> None:
    """Upload an object, whole or not at all. An error from `chunks` is raised unchanged."""
    if size <= _PART_BYTES:
        bucket.put(path, b"".join(chunks))
        return
    failures: list[BaseException] = []

    def recording_failures() -> Iterator[bytes]:
        try:
            yield from chunks
        except BaseException as error:
            failures.append(error)
            raise

    part = max(_PART_BYTES, size // _MAX_PARTS + 1)
    try:
        bucket.put(
            path, recording_failures(), chunk_size=part, max_concurrency=max(1, _PARTS_IN_FLIGHT * _PART_BYTES // part)
        )
    except Exception:
        if failures:
            raise failures[0] from None
        raise


@contextlib.contextmanager
def as_outage(*, reading: bool = False) -> Iterator[None]:
    """Log the store's errors and raise them as `Outage`. With `reading`, a FileNotFoundError stays one."""
    try:
        yield
    except FileNotFoundError:
        if reading:
            raise
        raise Outage("The bucket does not exist, or") from None
    except BaseError as error:
        logger.warning("The object store failed: %s", _cause(error))
        refused = isinstance(error, PermissionDeniedError | UnauthenticatedError)
        raise Outage("With these credentials, the object store" if refused else "The object store") from None


def _cause(error: Exception) -> str:
    # The rest is a dump of the response, which can echo a signature.
    return str(error).partition("\n")[0].partition("<?xml")[0]
