"""What every kind of registry provides."""

import abc
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, NamedTuple, TypeVar

from pydantic import BaseModel, StringConstraints, ValidationError

from epcache.config.hooks import Incoming
from epcache.domain.errors import Problem, invalid
from epcache.hooks.remote import Remote, authorization_of
from epcache.store.cache import Cache
from epcache_client.wire import CompileResult

Text = Annotated[str, StringConstraints(pattern=r"^[^\x00-\x1f\x7f]+$", max_length=512)]
_Body = TypeVar("_Body", bound=BaseModel)


class Event(BaseModel):
    """What a delivery says. It is stored, so a field may be added but never changed."""

    id: str
    """The same in a repeat."""
    may_recur: bool = False
    """Whether a later, different event can have this id again."""
    model: Text
    version: Text | None = None
    tag: Text | None = None
    """An alias, tag or branch. The registry is asked where it points."""
    time: float | None = None
    aliases: list[Text] = []
    folder: str | None = None
    files: dict[str, str] = {}


class Version(BaseModel):
    """Stored, as an event is."""

    id: Text
    place: str
    """Where its files are, in the registry's terms. The same place always has the same files."""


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
    builds: list[tuple[str, CompileResult]]
    """Each with the label of its variant."""
    cache: Cache


class NoWorkError(Exception):
    """The delivery turns out to ask for nothing. The text says why."""


class Registry(abc.ABC):
    """One registry, for one step of one delivery. Every method may be run again after a crash."""

    counts_versions = False
    """Whether a higher number is a later version."""

    def __init__(self, hook: Incoming, event: Event) -> None:
        self.event = event
        self.remote = Remote(hook.url, authorization_of(hook), hook.origins)

    def close(self) -> None:
        self.remote.close()

    @staticmethod
    @abc.abstractmethod
    def events(secret: str, headers: Mapping[str, str], body: bytes) -> list[Event]:
        """Authenticate a request, and return those of its events that may bring a model."""

    @abc.abstractmethod
    def find(self) -> Version:
        """The version that the event means now."""

    @abc.abstractmethod
    def files(self, version: Version, limit: int) -> dict[str, RemoteFile]:
        """By path. A listing may stop once it is past `limit`."""

    def aliases(self, version: Version) -> list[str]:
        """Those that point to `version` now, whatever the event said."""
        try:
            return [self.event.tag] if self.event.tag and self.find().id == version.id else []
        except NoWorkError:
            return []

    def report(self, version: Version, outcome: CompiledVersion | Problem) -> None:  # noqa: B027
        """Tell the registry, where it can be told."""


def parse(kind: type[_Body], body: bytes) -> _Body:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        raise invalid(error.errors(), "delivery") from None


def kind_of(hook: Incoming) -> type[Registry]:
    """Imports only the kinds that are configured."""
    if hook.kind == "mlflow":
        from epcache.hooks.mlflow import MLflow

        return MLflow
    if hook.kind == "oci":
        from epcache.hooks.oci import Oci

        return Oci
    if hook.kind == "huggingface":
        from epcache.hooks.huggingface import Hub

        return Hub
    from epcache.hooks.generic import Generic

    return Generic
