"""Turn a registry's names into names that epcache allows, name a compiled version, and move its aliases."""

import hashlib
import re
from collections.abc import Sequence

from epcache.app.fleet import FleetManager
from epcache.hooks.records import RegistryEvent, RegistryVersion
from epcache.hooks.registry import Registry
from epcache.store.index.deliveries import DeliveryRow
from epcache.store.namespace.models import Models
from epcache_base.problems import Problem
from epcache_client.protocol.models import AliasTarget, BundlePublication, ModelVersion, Publication
from epcache_client.protocol.names import LATEST, TAG

_SEGMENT = re.compile(TAG)
_RENAMED = re.compile(r".*--[0-9a-f]{32}")
_Time = tuple[float, float]


def segment(text: str) -> str:
    """Return `text` if it is a valid part of a name, or else a renamed form of it.

    A text that only looks renamed is renamed too, so two texts never give one name.
    """
    if _SEGMENT.fullmatch(text) and not _RENAMED.fullmatch(text):
        return text
    return renamed(text)


def renamed(text: str) -> str:
    """Return the valid characters of `text`, followed by its digest."""
    readable = re.sub(r"[^A-Za-z0-9._-]+", "-", text).strip("._-")[:64] or "x"
    return f"{readable}--{hashlib.sha256(text.encode()).hexdigest()[:32]}"


def model_name(template: str, model: str) -> str:
    """Return a rule's `name` template, filled in with the registry's name of the model."""
    return template.replace("{name}", "/".join(map(segment, model.split("/"))))


class Publisher:
    """Never moves an alias backwards, in whatever order the deliveries end.

    Those of one model run one at a time, so none comes between asking the registry and moving an alias.
    """

    def __init__(
        self, fleet: FleetManager, models: Models, registry: Registry, row: DeliveryRow, lane: Sequence[DeliveryRow]
    ) -> None:
        self._fleet = fleet
        self._models = models
        self._registry = registry
        self._time = _time_of(row)
        self._earlier = [each for each in lane if each.status == "succeeded"]

    def publish(self, name: str, version: RegistryVersion, publication: Publication | BundlePublication) -> list[str]:
        """Publish the version under `name`, and return the registry's aliases that now point to it."""
        overtaken = {alias for each in self._earlier if _time_of(each) > self._time for alias in _event(each).aliases}
        aliases = [alias for alias in self._registry.aliases(version) if alias not in overtaken]
        publication = publication.model_copy(update={"aliases": [segment(alias) for alias in aliases]})
        own, latest = segment(version.id), self._latest_to_follow(name)
        is_behind = latest is not None and self._is_behind(name, own, latest.version)
        if latest and is_behind:
            self._models.point(name, LATEST, AliasTarget(version=latest.version))
        published = self._fleet.publish(name, own, publication)
        if latest and not is_behind and published.created_at > latest.created_at and LATEST not in published.aliases:
            self._models.point(name, LATEST, AliasTarget(version=own))
        return aliases

    def _latest_to_follow(self, name: str) -> ModelVersion | None:
        """Return what `latest` points to; None for a new model, or if the registry has a `latest` of its own."""
        if any(LATEST in (event.tag, *event.aliases) for event in map(_event, self._earlier)):
            return None
        try:
            return self._models.get(f"{name}:{LATEST}")
        except Problem as problem:
            if problem.code == "not_found":
                return None
            raise

    def _is_behind(self, name: str, own: str, other: str) -> bool:
        if self._registry.counts_versions and own.isdecimal() and other.isdecimal():
            return int(own) < int(other)
        return own != other and self._first_seen(name, own, self._time) < self._first_seen(name, other, (0, 0))

    def _first_seen(self, name: str, version: str, default: _Time) -> _Time:
        return min((_time_of(each) for each in self._earlier if each.model == f"{name}:{version}"), default=default)


def _event(row: DeliveryRow) -> RegistryEvent:
    return RegistryEvent.model_validate(row.event)


def _time_of(row: DeliveryRow) -> _Time:
    """Return the event's time, and then its arrival, which breaks ties between timestamps in whole seconds."""
    announced = _event(row).time
    return row.created_at if announced is None else announced, row.created_at
