"""Object stores, through obstore. Their endpoints and keys come from its usual variables, or an AWS profile."""

import contextlib
import functools
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from obstore.exceptions import BaseError, PermissionDeniedError, UnauthenticatedError
from obstore.store import from_url

from epcache.domain.errors import Outage
from epcache.store.watchdog import PROBE_SECONDS
from epcache_base.problems import Problem

_PART_BYTES = 5 << 20
_PARTS_IN_FLIGHT = 4
_MAX_PARTS = 10_000
_S3_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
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
_FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}
# obstore asks again five minutes before the end, and botocore renews what has less than ten left.
_KEYS_LAST = timedelta(minutes=6)


class Bucket:
    """obstore's stores for one address, each with the time limits of its job.

    Making one contacts nothing. Raises `invalid_settings`.
    """

    def __init__(self, url: str, *, instance_credentials: bool) -> None:
        address = re.fullmatch(r"(s3|gs|az)://[\w.-]+(/[^?#]*)?", url)
        if not address:
            raise Problem("invalid_settings", "An object store's address is s3://, gs:// or az://, then BUCKET/PREFIX.")
        self._url, self._instance_credentials, self.is_s3 = url, instance_credentials, address[1] == "s3"
        choices = [(name, *_COMPANIONS.get(name, ())) for name in _CREDENTIALS[address[1]]]
        has_variables = any(all(map(os.environ.get, names)) for names in choices)
        self._profile = None
        if self.is_s3 and not has_variables:
            self._profile = find_profile(instance_credentials=instance_credentials)
        if not (has_variables or self._profile or instance_credentials):
            ways = [*map(" with ".join, choices), *["AWS_PROFILE to a profile that has some"] * self.is_s3]
            raise Problem(
                "invalid_settings",
                f"There are no credentials for {url}. Set {'; or '.join(ways)}. To use the cloud machine's own, set "
                "instance_credentials.",
            )
        endpoints = [*map(os.environ.get, _S3_ENDPOINTS), self._profile.endpoint if self._profile else None]
        self._endpoint = next(filter(None, endpoints), None) if self.is_s3 else None
        if self._endpoint:
            _require_endpoint(self._endpoint, "AWS_ENDPOINT_URL, or a profile's endpoint_url,")
        self.store = self._open(self._endpoint, read_seconds=30)
        """For all but uploads."""

    @functools.cached_property
    def uploads(self) -> Any:
        # obstore's wait for an answer begins before the body is sent, so it must cover the parts on a slow line.
        return self._open(self._endpoint, read_seconds=120)

    @functools.cached_property
    def probes(self) -> Any:
        return self._open(self._endpoint, read_seconds=PROBE_SECONDS, retries=0)

    def signer_for(self, endpoint: str) -> Any:
        """Return a store that signs addresses at another endpoint of the same bucket. Signing does not contact it."""
        if not self.is_s3:
            raise Problem("invalid_settings", "public_store_endpoint is only for a store_url that begins with s3://.")
        if os.environ.get("AWS_ENDPOINT_URL_S3"):  # obstore lets nothing override it
            detail = "With public_store_endpoint, set AWS_ENDPOINT_URL in place of AWS_ENDPOINT_URL_S3."
            raise Problem("invalid_settings", detail)
        _require_endpoint(endpoint, "public_store_endpoint")
        return self._open(endpoint, read_seconds=30)

    def botocore_client(self) -> Any:
        """Return an S3 client with the same endpoint and credentials, for what obstore cannot do."""
        from botocore.config import Config

        config = Config(
            connect_timeout=5, read_timeout=30, retries={"max_attempts": 1}, s3={"addressing_style": "path"}
        )
        if self._profile:
            session = self._profile.session
        else:
            session = botocore_session(instance_credentials=self._instance_credentials)
        return session.create_client("s3", os.environ.get("AWS_REGION"), endpoint_url=self._endpoint, config=config)

    def _open(self, endpoint: str | None, *, read_seconds: float, retries: int = 2) -> Any:
        """Retries are few, so that a request learns of an outage at once. Jobs and clients wait it out themselves."""
        client: Any = {"connect_timeout": "5s", "read_timeout": f"{read_seconds}s", "timeout": timedelta(days=1)}
        options: dict[str, Any] = {}
        if endpoint:
            client["allow_http"] = endpoint.startswith("http:")
            options["endpoint"] = endpoint
        if self._profile:
            options["credential_provider"] = self._profile.keys
            options |= {"region": self._profile.region} if self._profile.region else {}
        try:
            return from_url(self._url, client_options=client, retry_config={"max_retries": retries}, **options)
        except (BaseError, ValueError) as error:
            detail = f"The object store {self._url} cannot be used: {cause_of(error)}"
            raise Problem("invalid_settings", detail) from None


def _require_endpoint(endpoint: str, setting: str) -> None:
    # obstore panics on any other.
    if not re.fullmatch(r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?(/[\w./-]*)?", endpoint, re.ASCII):
        raise Problem("invalid_settings", f"{setting} is http://HOST:PORT or https://HOST.")


def put_stream(bucket: Bucket, path: str, chunks: Iterable[bytes], size: int) -> None:
    """Upload an object, whole or not at all. An error from `chunks` is raised unchanged."""
    if size <= _PART_BYTES:
        bucket.uploads.put(path, b"".join(chunks))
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
        bucket.uploads.put(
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
        logger.warning("The object store failed: %s", cause_of(error))
        refused = isinstance(error, PermissionDeniedError | UnauthenticatedError)
        raise Outage("With these credentials, the object store" if refused else "The object store") from None


def cause_of(error: Exception) -> str:
    """Return the start of an error's message. The rest is a dump of the response, which can echo a signature."""
    return str(error).partition("\n")[0].partition("<?xml")[0]


class Profile(NamedTuple):
    """One from `AWS_PROFILE` and `~/.aws`, which obstore does not read."""

    session: Any
    keys: Callable[[], dict[str, Any]]
    """A credential provider for obstore."""
    region: str | None
    endpoint: str | None


def botocore_session(*, instance_credentials: bool) -> Any:
    """Return a session of botocore's, which asks the metadata service only with `instance_credentials`."""
    # Here, since it costs tens of megabytes, and most processes never need it.
    import botocore.session

    if not instance_credentials:
        # The one switch for all ways there: the last resort, `credential_source`, `defaults_mode`, and the AWS command
        # as a `credential_process`.
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    return botocore.session.get_session()


def find_profile(*, instance_credentials: bool) -> Profile | None:
    """Return the chosen or the default profile, or None if it has no credentials. Raises `invalid_settings`."""
    files = (os.path.expanduser(os.environ.get(name, default)) for name, default in _FILES.items())
    if not (os.environ.get("AWS_PROFILE") or any(map(os.path.isfile, files))):
        return None
    session = botocore_session(instance_credentials=instance_credentials)

    def keys() -> dict[str, Any]:
        found = session.get_credentials().get_frozen_credentials()
        secrets = {"access_key_id": found.access_key, "secret_access_key": found.secret_key, "token": found.token}
        return secrets | {"expires_at": datetime.now(UTC) + _KEYS_LAST}

    try:
        if session.get_credentials() is None:
            return None
        keys()  # so that a login which has expired is explained now
        own = session.get_scoped_config()
        for_s3 = session.full_config.get("services", {}).get(own.get("services"), {}).get("s3", {})
        endpoint = for_s3.get("endpoint_url") or own.get("endpoint_url")
        return Profile(session, keys, os.environ.get("AWS_REGION") or session.get_config_variable("region"), endpoint)
    except Exception as error:  # a credential_process can fail in any way
        cause = str(error).partition("\n")[0].rstrip(".")
        needs_setting = "credential_source" in cause and not instance_credentials
        advice = " To use the cloud machine's own credentials, set instance_credentials." if needs_setting else ""
        raise Problem("invalid_settings", f"The AWS profile cannot be used: {cause}.{advice}") from None
