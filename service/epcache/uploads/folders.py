"""A folder of models that came as an archive, or from a registry."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from epcache.config.settings import Settings
from epcache.uploads.archives import unpack
from epcache.uploads.selection import is_sample, require_samples
from epcache.uploads.spool import SpooledFile, Spools, UploadLimits
from epcache_base.paths import normal_path
from epcache_client.protocol.patterns import split_scope


@dataclass(frozen=True)
class ReceivedFolder:
    files: Mapping[str, SpooledFile]
    samples: Mapping[str, SpooledFile]

    def fields(self) -> dict[str, Any]:
        """Return the fields of a `FolderSource` that name these files."""
        return {
            "folder": {path: file.digest for path, file in self.files.items()},
            "samples": {name: file.digest for name, file in self.samples.items()},
        }

    def by_digest(self) -> dict[str, Path]:
        """Return where each file is on disk, by its SHA-256."""
        return {file.digest: file.path for file in (*self.files.values(), *self.samples.values())}


def unpack_folder(
    archive: SpooledFile, spools: Spools, settings: Settings, samples: Iterable[str], omit: Sequence[str]
) -> ReceivedFolder:
    """Return an archive's files. `samples` are places among them, each `PATH` or `PATTERN:PATH`."""
    files = unpack(archive, spools, UploadLimits(settings, "Unpacked, the upload"), omit)
    return ReceivedFolder(files, {name: files[path] for name, path in samples_among(files, samples).items()})


def samples_among(paths: Collection[str], places: Iterable[str]) -> dict[str, str]:
    """Return the path of each sample file at these places, by its name in a request. Raises `invalid_samples`."""
    found: dict[str, str] = {}
    for entry in places:
        pattern, place = split_scope(entry)
        at, scope = normal_path(place), f"{pattern}:" if pattern else ""
        within = (path for path in paths if (path == at or path.startswith(f"{at}/")) and is_sample(path))
        found |= require_samples({scope + path: path for path in within}, place)
    return found
