"""Download the files of a version that its model or its bundle needs, and no others."""

import posixpath
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from epcache.config.hooks import Rule
from epcache.config.settings import Settings
from epcache.hooks.registry import RemoteFile
from epcache.uploads.archives import Archive
from epcache.uploads.bodies import Part
from epcache.uploads.outlines import read_outlines
from epcache.uploads.selection import (
    ReceivedFolder,
    ReceivedSource,
    carried_paths,
    choose_model,
    find_models,
    inputs_among,
    select_source,
)
from epcache.uploads.spool import SpooledFile, Spools, UploadLimits
from epcache_base.paths import normal_path, require_portable
from epcache_base.problems import Problem, listing
from epcache_client.protocol.input_data import INPUT_KINDS, InputKind
from epcache_client.protocol.layout import INDEX_FILE, is_junk, is_model, matches, split_scope

_ARCHIVES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".zip")


def download_source(files: Mapping[str, RemoteFile], rule: Rule, spools: Spools, settings: Settings) -> ReceivedSource:
    """Download the rule's model and inputs from among `files`, with the weight files that the model names."""
    version = _VersionFiles(files, spools, settings)
    model = choose_model(version.paths, rule.model, "The version")
    parts = [Part("model", model, version.fetch([model])[model])]
    folder = model.removesuffix(posixpath.basename(model))
    beside = [path for path in version.paths if path.startswith(folder) and path != model]
    named = set(map(_file_name, _weight_locations(parts[0].file.path, settings))) if beside else set()
    weights = version.fetch([path for path in beside if _file_name(path) in named])
    parts += [Part("files", path, file) for path, file in weights.items()]
    for kind, found in version.inputs(rule).items():
        parts += [Part(kind, split_scope(name)[1], file) for name, file in found.items()]
    return select_source(parts, spools, settings, model, None)


def download_folder(files: Mapping[str, RemoteFile], rule: Rule, spools: Spools, settings: Settings) -> ReceivedFolder:
    """Download all of `files` that the rule does not omit, and its inputs. Calibration data is not carried."""
    version = _VersionFiles(files, spools, settings, rule.omit)
    paths = carried_paths(version.paths, rule.calibration)
    paths = [path for path in paths if not (matches(path, rule.omit) or is_junk(path))]
    if not any(map(is_model, paths)):  # before a download that would be for nothing
        raise Problem("no_model", f"The version has no .onnx file. It holds: {listing(sorted(paths))}.")
    require_portable([INDEX_FILE, *paths])
    inputs = version.inputs(rule)
    return ReceivedFolder(version.fetch(paths), inputs)


class _VersionFiles:
    """A version's files, with those in its archives. Each is downloaded or unpacked when it is first asked for."""

    def __init__(
        self, files: Mapping[str, RemoteFile], spools: Spools, settings: Settings, omit: Sequence[str] = ()
    ) -> None:
        self._spools = spools
        self._limits = UploadLimits(settings, "The version")
        self._files: dict[str, RemoteFile | Archive | SpooledFile] = {}
        unpacking, has_model = UploadLimits(settings, "Unpacked, the version"), bool(find_models(files))
        for path, file in files.items():
            if file.is_packed or (not has_model and path.lower().endswith(_ARCHIVES)):
                archive = Archive(self._download(path, file), spools, unpacking, omit)
                self._files.update(dict.fromkeys(archive.paths, archive))
            else:
                self._files[normal_path(path)] = file
        self.paths = list(self._files)

    def inputs(self, rule: Rule) -> dict[InputKind, dict[str, SpooledFile]]:
        places = zip(INPUT_KINDS, ([rule.samples] if rule.samples else [], rule.calibration), strict=True)
        settings = self._limits.settings
        return {kind: inputs_among(kind, self.paths, at, self.fetch, self._spools, settings) for kind, at in places}

    def fetch(self, paths: Collection[str]) -> dict[str, SpooledFile]:
        found = {}
        for path in paths:
            file = self._files[path]
            if isinstance(file, RemoteFile):
                file = self._files[path] = self._download(path, file)
            elif isinstance(file, Archive):  # all of its files at once, since a tar is read from its start
                unpacked = file.unpack(each for each in paths if self._files[each] is file)
                self._files.update(unpacked)
                file = unpacked[path]
            found[path] = file
        return found

    def _download(self, path: str, file: RemoteFile) -> SpooledFile:
        self._limits.charge(files=1)
        received = self._spools.copy(_charged(file.chunks(), self._limits))
        if file.sha256 not in (None, received.digest):
            raise Problem("digest_mismatch", f"{path!r} has the SHA-256 {received.digest}, not {file.sha256}.")
        return received


def _charged(chunks: Iterator[bytes], limits: UploadLimits) -> Iterator[bytes]:
    for chunk in chunks:
        limits.charge(len(chunk))
        yield chunk


def _file_name(path: str) -> str:
    """Return the last part of a path, the same whatever its case, slashes or Unicode form."""
    return posixpath.basename(unicodedata.normalize("NFC", path).replace("\\", "/")).lower()


def _weight_locations(model: Path, settings: Settings) -> list[str]:
    (outline,) = read_outlines([model], settings)
    # The compile says what is wrong with an invalid model. After any other error, a retry must find the weights.
    if outline.error and not outline.is_final:
        raise Problem.from_document({"code": outline.error[0], "detail": outline.error[1]})
    return outline.weights
