"""Every build that a key has had. A row outlives the files, as their copies do."""

from collections.abc import Collection, Iterable
from typing import NamedTuple, Self

from sqlalchemy import Connection, delete, insert, select

from epcache.store.index.schema import published_builds
from epcache_client.protocol.builds import Repair
from epcache_client.protocol.manifest import Manifest


class PublishedBuild(NamedTuple):
    files: list[str]
    """The SHA-256 of each file of the separate form."""
    embedded: str | None
    repairs: list[Repair]
    published_at: float

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        """Return the build that a manifest describes."""
        files = [file.sha256 for file in manifest.files]
        embedded = manifest.embedded.sha256 if manifest.embedded else None
        return cls(files, embedded, manifest.report.repairs, manifest.created_at.timestamp())

    def has(self, digests: Collection[str]) -> bool:
        """Return whether a copy with these digests, in either form, is of this build."""
        return bool(digests) and (set(self.files).issuperset(digests) or self.embedded in digests)

    def has_no_more_than(self, repairs: Iterable[Repair]) -> bool:
        """Return whether it lacks every repair but these, and so has any fault that they leave."""
        return _kinds(self.repairs) <= _kinds(repairs)


def add(connection: Connection, namespace: str, key: str, build: PublishedBuild) -> None:
    """Record a build that is being published."""
    row = {"namespace": namespace, "key": key, "model": build.files[0]}
    connection.execute(delete(published_builds).filter_by(**row))
    repairs = [repair.model_dump() for repair in build.repairs]
    connection.execute(insert(published_builds), row | build._asdict() | {"repairs": repairs})


def under(connection: Connection, namespace: str, key: str, stored: Manifest | None) -> list[PublishedBuild]:
    """Return a key's builds, oldest first. `stored` is among them, even if an earlier release has published it."""
    query = select(published_builds).filter_by(namespace=namespace, key=key).order_by(published_builds.c.published_at)
    builds = [
        PublishedBuild(row.files, row.embedded, [Repair(**each) for each in row.repairs], row.published_at)
        for row in connection.execute(query)
    ]
    if stored and not any(build.has([file.sha256 for file in stored.files]) for build in builds):
        builds.append(PublishedBuild.of(stored))
    return builds


def _kinds(repairs: Iterable[Repair]) -> set[tuple[str, str]]:
    return {(repair.output, repair.action) for repair in repairs}
