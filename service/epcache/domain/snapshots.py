"""A snapshot is one version's result for one target, as the folder that other tools' protocols download."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from epcache.domain.downloads import Download
from epcache_base.digests import digest_of
from epcache_client.protocol.builds import Result

SEPARATOR = "--"
SnapshotForm = Literal["commit", "files", "image"]
"""The Hub's, an OCI artifact, or an OCI image."""


class Selection(NamedTuple):
    name: str
    tag: str
    target: str
    toolchain: str | None = None
    """By default, the version's."""

    @property
    def reference(self) -> str:
        return f"{self.name}:{self.tag}"

    @property
    def revision(self) -> str:
        return SEPARATOR.join(filter(None, self[1:]))


def readings_of(name: str, revision: str) -> Iterator[Selection]:
    """Yield what `TAG--TARGET` or `TAG--TARGET--TOOLCHAIN` can mean, since a tag may have the separator too."""
    parts = revision.split(SEPARATOR)
    for count in (1, 2):
        if parts[:-count] and all(parts[-count:]):
            yield Selection(name, SEPARATOR.join(parts[:-count]), *parts[-count:])
    yield Selection(name, revision, "")


@dataclass(frozen=True)
class Snapshot:
    selection: Selection
    """With the version and the target themselves, and no alias."""
    result: Result
    files: Mapping[str, Download]

    @cached_property
    def commit(self) -> str:
        """Forty digits, as Git has, which change with the version and with any file."""
        return digest_of([self.selection, {path: file.etag for path, file in self.files.items()}])[:40]

    @cached_property
    def first_model(self) -> str:
        """The path whose download counts as the hit, so that a client's look at its own cache is none."""
        return min(self.result.artifacts())
