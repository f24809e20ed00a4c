"""Describe a model on this machine as an upload would arrive."""

import contextlib
import functools
import posixpath
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ep_context import Payload, tensors
from ep_context.formats import HEAD_BYTES
from epcache.config.settings import Settings
from epcache.uploads.archives import is_archive
from epcache.uploads.bodies import Part
from epcache.uploads.selection import ReceivedFolder, ReceivedSource, select_source
from epcache.uploads.spool import SpooledFile, Spools, UploadLimits
from epcache.uploads.weights import external_tensors
from epcache_base.files import sha256_of_chunks
from epcache_base.paths import file_beside, relative_path
from epcache_base.problems import Problem
from epcache_client.local.folder import list_folder
from epcache_client.local.input_archives import inputs_in
from epcache_client.local.input_files import InputPlace, Places, input_files, input_places, listed_places
from epcache_client.protocol.input_data import INPUT_KINDS, InputKind, is_input_file, require_inputs
from epcache_client.terminal import Show, counted


class InputPaths(NamedTuple):
    """Where the inputs that come with a model are."""

    samples: tuple[str, ...] = ()
    calibration: tuple[str, ...] = ()

    @classmethod
    def of(cls, samples: Places, calibration: Places) -> "InputPaths":
        """Return the places that a command's flags give."""
        return cls(tuple(listed_places(samples)), tuple(listed_places(calibration)))


class LocalFiles:
    """Hashes each file once, and keeps what it unpacks until it is closed."""

    def __init__(self, settings: Settings, show: Show) -> None:
        self._settings = settings
        self._show = show
        self._stack = contextlib.ExitStack()
        self._described: dict[Path, SpooledFile] = {}

    @property
    def originals(self) -> Collection[Path]:
        return self._described.keys()

    def source(self, path: Path, choice: str | None, inputs: InputPaths) -> ReceivedSource:
        """Return the model at `path` with its weights and its `inputs`. `choice` picks a model of an archive."""
        calibration = self._inputs("calibration", input_places(inputs.calibration, of_folder=False))
        parts = [
            Part("samples", place.prefix + name, self.describe(file))
            for place in input_places(inputs.samples, of_folder=False)
            for name, file in input_files("samples", place.path, {}).items()
        ]
        parts.append(Part("model", "model.onnx", self.describe(path)))
        archive = is_archive(parts[-1].file.head)
        found = select_source(parts, self._spools, self._settings, choice if archive else None, None)
        found = replace(found, calibration=calibration)
        external = external_tensors(found.model.path, self._settings.max_graph_size)
        if archive:
            # Others, such as the same weights as safetensors, would be uploaded for nothing.
            named = {posixpath.basename(relative_path(tensors.location_of(each))) for each in external}
            return replace(found, files={p: file for p, file in found.files.items() if posixpath.basename(p) in named})
        find_file = functools.cache(functools.partial(file_beside, path))
        paths = {tensors.location_of(each): tensors.external_payload(each, find_file).path for each in external}
        weights = {relative_path(location): self.describe(file) for location, file in paths.items()}
        return replace(found, name=path.name, files=weights)

    def folder(self, root: Path, inputs: InputPaths, omit: Sequence[str]) -> ReceivedFolder:
        """Return a folder's files and its `inputs`, each of which is `PATH` or `PATTERN:PATH`."""
        places = {kind: input_places(getattr(inputs, kind), of_folder=True) for kind in INPUT_KINDS}
        found = {kind: self._inputs(kind, at) for kind, at in places.items()}
        listed = list_folder(root, omit, [each.path for each in places["calibration"]])
        return ReceivedFolder({path: self.describe(file) for path, file in listed.files.items()}, found)

    def _inputs(self, kind: InputKind, places: Sequence[InputPlace]) -> dict[str, SpooledFile]:
        found: dict[str, SpooledFile] = {}
        for place in places:
            limits, own = UploadLimits(self._settings, f"Unpacked, {place.path}"), dict[str, SpooledFile]()
            for name, file in input_files(kind, place.path, {}).items():
                if is_input_file(name):
                    own[name] = self.describe(file)
                else:
                    for inside, chunks in inputs_in(file, kind):
                        own[inside] = self._spools.copy(_charged(chunks, limits))
            named = {place.prefix + name: file for name, file in own.items()}
            found |= require_inputs(kind, named, str(place.path))
        return found

    def close(self) -> None:
        """Delete what was unpacked."""
        self._stack.close()

    def describe(self, path: Path) -> SpooledFile:
        """Return a file with its digest. Raises `not_found`."""
        if not path.is_file():
            state = "is not a regular file" if path.exists() else "does not exist"
            raise Problem("not_found", f"{path} {state}.")
        real = path.resolve()
        if real not in self._described:
            payload = Payload(real)
            digest = sha256_of_chunks(counted(payload.chunks(), self._show, f"hashing {path.name}", payload.size))
            head = Payload(real, 0, min(HEAD_BYTES, payload.size)).read()
            self._described[real] = SpooledFile(real, digest, payload.size, head)
        return self._described[real]

    @functools.cached_property
    def _spools(self) -> Spools:
        folder = self._stack.enter_context(tempfile.TemporaryDirectory())
        return self._stack.enter_context(Spools.within(Path(folder)))


def _charged(chunks: Iterable[bytes], limits: UploadLimits) -> Iterator[bytes]:
    """Count one file against the limits as it is unpacked."""
    limits.charge(files=1)
    for chunk in chunks:
        limits.charge(len(chunk))
        yield chunk
