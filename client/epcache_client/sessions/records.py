"""What `session` and `bundle` keep in the local cache about a model. The application and its helpers both write it."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from epcache_client.protocol.verification import Verified
from epcache_client.vendors.interface import ProviderChoice


class CachedArtifact(NamedTuple):
    """A compiled model or a bundle, from a server or compiled here."""

    entry: str
    model: str
    """The name of the entry's first file."""
    provider: str
    device: str
    provider_options: dict[str, str]
    compatibility: str | None = None
    key: str | None = None
    target: str | None = None
    version: str | None = None
    checked_at: float = 0
    """When the server last named it."""
    proofs: dict[str, Verified] | None = None
    """What the server has shown of each model, by path. Earlier releases did not record it."""
    tolerance: float = 0
    self_test: str | None = None
    """Of one model."""
    self_tests: Sequence[Sequence[Any]] = ()
    """Of a bundle, each with the fields of `SelfTestFiles`."""
    copies: dict[str, list[str]] | None = None
    """The digests of each artifact's files, by its key."""
    refusals: Mapping[str, str] = {}
    """The provider's reasons against other artifacts, by `refusal_key`."""

    @property
    def choice(self) -> ProviderChoice:
        return ProviderChoice(self.provider, self.device, self.provider_options)


class CachedSource(NamedTuple):
    """The source of a named model."""

    entry: str
    model: str
    version: str
    defaults: Mapping[str, Any] = {}
    checked_at: float = 0


class Moment(NamedTuple):
    """When something was last tried."""

    checked_at: float


class PendingWarnings(NamedTuple):
    """What a helper could not tell the application, for the next start to log."""

    by_code: Mapping[str, str] = {}


def refusal_key(target: str | None, compatibility: str | None) -> str:
    """Return the key under which a record's `refusals` has the provider's reason against an artifact."""
    return f"{target} {compatibility}"


def is_recent(record: CachedArtifact | CachedSource | Moment | None, seconds: float) -> bool:
    """Return whether the record is at most so old."""
    return record is not None and abs(time.time() - record.checked_at) <= seconds
