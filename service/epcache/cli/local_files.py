"""Describe a model on this machine as an upload would arrive."""

import contextlib
import functools
import os
import posixpath
import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ep_context import Payload, tensors
from ep_context.formats import HEAD_BYTES
from epcache.config.settings import Settings
from epcache.uploads.archives import is_archive
from epcache.uploads.bodies import Part
from epcache.uploads.selection import ReceivedFolder, ReceivedSource, is_sample, require_samples, select_source
from epcache.uploads.spool import SpooledFile, Spools
from epcache.uploads.weights import external_tensors
from epcache_base.files import sha256_of_chunks
from epcache_base.paths import file_beside, relative_path
from epcache_base.problems import Problem
from epcache_client.local.folder import list_folder
from epcache_client.protocol.layout import split_scope
from epcache_client.terminal import Show, counted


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

    def source(self, path: Path, choice: str | None, samples: Sequence[Path]) -> ReceivedSource:
        """Return the model at `path` with its weights and `samples`. `choice` picks a model of an archive."""
        parts = [Part("samples", name, self.describe(file)) for name, file in sample_files(samples)]
        parts.append(Part("model", "model.onnx", self.describe(path)))
        archive = is_archive(parts[-1].file.head)
        found = select_source(parts, self._spools, self._settings, choice if archive else None, None)
        external = external_tensors(found.model.path, self._settings.max_graph_size)
        if archive:
            # Others, such as the same weights as safetensors, would be uploaded for nothing.
            named = {posixpath.basename(relative_path(tensors.location_of(each))) for each in external}
            return replace(found, files={p: file for p, file in found.files.items() if posixpath.basename(p) in named})
        find_file = functools.cache(functools.partial(file_beside, path))
        paths = {tensors.location_of(each): tensors.external_payload(each, find_file).path for each in external}
        weights = {relative_path(location): self.describe(file) for location, file in paths.items()}
        return replace(found, name=path.name, files=weights)

    def folder(self, root: Path, samples: Sequence[Path], omit: Sequence[str]) -> ReceivedFolder:
        """Return a folder's files and the samples, each of which is `PATH` or `PATTERN:PATH`."""
        listed = {path: self.describe(file) for path, file in list_folder(root, omit).files.items()}
        by_scope: dict[str, list[Path]] = {}
        for pattern, path in (split_scope(str(each)) for each in samples):
            by_scope.setdefault(f"{pattern}:" if pattern else "", []).append(Path(path))
        named = {
            scope + name: self.describe(file) for scope, paths in by_scope.items() for name, file in sample_files(paths)
        }
        return ReceivedFolder(listed, named)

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


def sample_files(paths: Sequence[Path]) -> Iterator[tuple[str, Path]]:
    """Yield each sample file with a name. Several paths are numbered, since their files may share a name."""
    for number, path in enumerate(paths):
        prefix = f"{number}/" if len(paths) > 1 else ""
        found = {path.name: path}
        if path.is_dir():
            inside = {file.relative_to(path).as_posix(): file for file in sorted(path.rglob("*"))}
            found = require_samples({name: file for name, file in inside.items() if is_sample(name)}, str(path))
        # A file's name is only a label, and need not be valid Unicode.
        yield from ((prefix + os.fsencode(name).decode(errors="replace"), file) for name, file in found.items())
