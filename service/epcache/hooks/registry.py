"""What every kind of registry provides."""

import abc
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from pydantic import ValidationError

from epcache.config.hooks import RegistryHook
from epcache.config.settings import Settings
from epcache.hooks.records import RegistryEvent, RegistryVersion, ReportedResult
from epcache.hooks.remote import Document, RemoteClient, authorization_of
from epcache.store.namespace.cache import Cache
from epcache_base.problems import Problem, invalid
from epcache_client.protocol.builds import CompileResult
from epcache_client.protocol.bundles import BundleResult


class RemoteFile(NamedTuple):
    chunks: Callable[[], Iterator[bytes]]
    sha256: str | None = None
    is_packed: bool = False
    """An archive, whatever its name."""


class CompiledVersion(NamedTuple):
    name: str
    """`NAME:VERSION` in epcache."""
    aliases: list[str]
    """The registry's own, which point to the version now."""
    builds: list[tuple[str, CompileResult | BundleResult]]
    """Each with the label of its variant."""
    cache: Cache


class NothingToImportError(Exception):
    """The delivery needs no work, and is recorded as ignored. The message says why."""


class Registry(abc.ABC):
    """One registry, for one step of one delivery. Every method may be run again after a crash."""

    counts_versions = False
    """Whether a higher number is a later version."""

    def __init__(self, hook: RegistryHook, event: RegistryEvent) -> None:
        self.event = event
        self.remote = RemoteClient(hook.url, authorization_of(hook), hook.origins)

    def close(self) -> None:
        """Close the connections to the registry."""
        self.remote.close()

    @staticmethod
    @abc.abstractmethod
    def events(secret: str, headers: Mapping[str, str], body: bytes) -> list[RegistryEvent]:
        """Authenticate a request, and return those of its events that may bring a model."""

    @abc.abstractmethod
    def find(self) -> RegistryVersion:
        """Return the version that the event refers to now. Raises `NothingToImportError` if there is none."""

    @abc.abstractmethod
    def files(self, version: RegistryVersion, settings: Settings) -> dict[str, RemoteFile]:
        """Return the version's files by path. A listing may stop once it has more than `max_upload_files`."""

    def aliases(self, version: RegistryVersion) -> list[str]:
        """Return the aliases that point to `version` now, which may differ from the event's."""
        try:
            return [self.event.tag] if self.event.tag and self.find().id == version.id else []
        except NothingToImportError:
            return []

    def report_success(self, version: RegistryVersion, compiled: CompiledVersion) -> None:  # noqa: B027
        """Tell the registry what was compiled, if this kind has a way to."""

    def report_failure(self, version: RegistryVersion, problem: Problem) -> None:  # noqa: B027
        """Tell the registry why the version failed, if this kind has a way to."""

    def place_of(self, reported: ReportedResult, compiled: CompiledVersion) -> str | None:
        """Return where `report_success` has put a result, if anywhere. The next three are called only for such."""
        return None

    def is_ours(self, reported: ReportedResult) -> bool:
        """Return whether the result's place is still as epcache left it."""
        return False

    def withdraw(self, reported: ReportedResult, problem: Problem) -> None:  # noqa: B027
        """Take back a result that was disproved."""

    def restore(self, reported: ReportedResult, cache: Cache, *, is_last: bool) -> None:  # noqa: B027
        """Put a sound result where one was withdrawn. With `is_last`, the version then has all its results."""


def parse(kind: type[Document], body: bytes) -> Document:
    """Return a webhook's JSON body as a `kind`. Raises `invalid_request`."""
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        raise invalid(error.errors(), "delivery") from None
