"""Among the files that were sent, find the model or the folder of models, the weights and the sample inputs."""

import posixpath
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from epcache.config.settings import Settings
from epcache.uploads.archives import Archive, add_file, is_archive, unpack
from epcache.uploads.bodies import Part, refuse_other_format
from epcache.uploads.outlines import read_outlines
from epcache.uploads.spool import SpooledFile, Spools, UploadLimits
from epcache_base.paths import is_portable, normal_path, relative_path, require_portable
from epcache_base.problems import Problem, listing
from epcache_client.protocol.builds import Build
from epcache_client.protocol.layout import is_junk, is_model, split_scope
from epcache_client.protocol.request_paths import check_paths
from epcache_client.protocol.spec import Options, default_name, validated

_T = TypeVar("_T")
_SAMPLE = re.compile(r"(?i:.*\.npz)|(.*/)?input_\d+\.pb")
_TEST_DATA = re.compile(r"test_data_set_\d+/input_\d+\.pb")


@dataclass(frozen=True)
class ReceivedSource:
    name: str
    model: SpooledFile
    files: Mapping[str, SpooledFile]
    samples: Mapping[str, SpooledFile]
    reference: "ReceivedSource | None" = None

    def with_reference(self, reference: "ReceivedSource") -> Self:
        """Return this source with a model to compare with. Test data that came along with that is left out."""
        return replace(self, reference=replace(reference, samples={}))

    def build(self, options: Options) -> Build:
        """Return the request to build these files with `options`. Raises `invalid_request` or `unsafe_path`."""
        fields = {
            **options.model_dump(),
            **self._digests(),
            "name": options.name or default_name(self.name),
            "samples": {path: file.digest for path, file in self.samples.items()},
            "reference": self.reference._digests() if self.reference else None,
        }
        build = validated(Build, fields)
        check_paths(build)
        return build

    def by_digest(self) -> dict[str, Path]:
        """Return where each file is on disk, by its SHA-256."""
        own = {file.digest: file.path for file in (self.model, *self.files.values(), *self.samples.values())}
        return (self.reference.by_digest() if self.reference else {}) | own

    def _digests(self) -> dict[str, Any]:
        return {"model": self.model.digest, "files": {path: file.digest for path, file in self.files.items()}}


def is_sample(path: str) -> bool:
    """Return whether `path` is named like a file of sample inputs."""
    return bool(_SAMPLE.fullmatch(path)) and not is_junk(path)


def find_models(paths: Collection[str], choice: str | None = None) -> list[str]:
    """Return the models among `paths`; with `choice`, the file at that path, or else the models whose path ends so."""
    models = sorted(filter(is_model, paths))
    if not choice:
        return models
    chosen_path = normal_path(choice)
    return [chosen_path] if chosen_path in paths else [path for path in models if path.endswith(f"/{chosen_path}")]


def select_source(
    parts: Sequence[Part], spools: Spools, settings: Settings, model: str | None, samples: str | None
) -> ReceivedSource:
    """Unpack `parts`, and return the model with its weights, samples and reference.

    `model` and `samples` are the user's choices among the paths; `samples` of "" means none. Raises `no_model` or
    `ambiguous_model`.
    """
    unpacking = UploadLimits(settings, "Unpacked, the upload")
    source = _select([part for part in parts if part.field != "reference"], spools, unpacking, model, samples)
    if reference := [part for part in parts if part.field == "reference"]:
        try:
            return source.with_reference(_select(reference, spools, unpacking, None, ""))
        except Problem as problem:
            if problem.code in ("no_model", "ambiguous_model"):
                sent = listing(part.filename for part in reference)
                problem.detail = f"The reference must be one .onnx with its weight files, or their archive: not {sent}."
            else:
                problem.detail = f"The reference cannot be used. {problem.detail}"
            raise
    return source


def _select(
    parts: Sequence[Part], spools: Spools, unpacking: UploadLimits, model: str | None, samples: str | None
) -> ReceivedSource:
    # A form of a whole folder may have junk such as `x:Zone.Identifier`, which is no reason to refuse it.
    parts = [part for part in parts if is_portable(part.filename) or not is_junk(normal_path(part.filename))]
    sent = [part for part in parts if not _is_sample_part(part)]
    files: dict[str, SpooledFile] = {}
    if len(sent) == 1 and is_archive(sent[0].file.head):
        files = _needed_files(Archive(sent[0].file, spools, unpacking), unpacking.settings, model, samples)
    else:
        named = [part for part in sent if part.field == "model" or len(sent) == 1]
        for part in sent:
            add_file(files, _path_of(part), part.file)
        require_portable(files)
        if len(named) == 1 and not (model and named[0].filename):
            model = _path_of(named[0])
    model = choose_model(files, model)
    refuse_other_format(files[model].head)
    beside = _within(files, posixpath.dirname(model))
    del beside[posixpath.basename(model)]

    chosen = _sample_parts(filter(_is_sample_part, parts), spools, unpacking)
    if samples:
        chosen |= require_samples(_samples_at(samples, files) or _samples_at(samples, beside), samples)
    elif samples is None and not chosen:
        chosen = {path: file for path, file in beside.items() if _TEST_DATA.fullmatch(path)}
    weights = {path: file for path, file in beside.items() if not is_sample(path)}
    return ReceivedSource(model, files[model], weights, chosen)


def _needed_files(
    archive: Archive, settings: Settings, model: str | None, samples: str | None
) -> dict[str, SpooledFile]:
    """Return an archive's files, without the large ones that are neither the model, its weights nor its samples."""
    if archive.packed:
        model = choose_model(archive.paths, model)
        file = archive.unpack([model])[model]
        names = set()
        if archive.packed:
            (outline,) = read_outlines([file.path], settings)
            names = {_file_name(location) for location in outline.weights}
        needed = [path for path in archive.packed if _file_name(path) in names]
        beside = _within({path: path for path in archive.packed}, posixpath.dirname(model))
        if samples:
            needed += [*_samples_at(samples, dict.fromkeys(archive.packed)), *_samples_at(samples, beside).values()]
        elif samples is None:
            needed += [path for name, path in beside.items() if _TEST_DATA.fullmatch(name)]
        archive.unpack(needed)
    return archive.files


def _file_name(path: str) -> str:
    return posixpath.basename(posixpath.normpath(unicodedata.normalize("NFC", path).replace("\\", "/")))


def require_samples(found: dict[str, _T], where: str) -> dict[str, _T]:
    """Return `found`. Raises `invalid_samples`, which names `where`, if it is empty."""
    if not found:
        raise Problem("invalid_samples", f"There is no .npz file and no input_N.pb file at {where!r}.")
    return found


def _is_sample_part(part: Part) -> bool:
    return part.field == "samples" or is_sample(part.filename)


def _samples_at(place: str, files: Mapping[str, _T]) -> dict[str, _T]:
    chosen_path = normal_path(place)
    return {
        path: file
        for path, file in files.items()
        if path == chosen_path or (path.startswith(f"{chosen_path}/") and is_sample(path))
    }


def _path_of(part: Part) -> str:
    return relative_path(part.filename or "model.onnx")


def choose_model(paths: Collection[str], choice: str | None, what: str = "The upload") -> str:
    """Return the one model among `paths` that fits `choice`. Raises `no_model` or `ambiguous_model` about `what`."""
    models = find_models(paths, choice)
    if choice and not models:
        raise Problem("no_model", f"{what} has no file {choice!r}. Its models are: {listing(find_models(paths))}.")
    if not models:
        detail = f"{what} has no .onnx file. It holds: {listing(sorted(paths))}. Add one, or name it with `model`."
        raise Problem("no_model", detail)
    if len(models) > 1:
        advice = "Choose one with `model`, or compile them all as a bundle: the folder itself, or /v1/bundles."
        raise Problem("ambiguous_model", f"{what} has several models: {listing(models)}. {advice}")
    return models[0]


def _within(files: Mapping[str, _T], folder: str) -> dict[str, _T]:
    prefix = f"{folder}/" if folder else ""
    return {path.removeprefix(prefix): file for path, file in files.items() if path.startswith(prefix)}


def _sample_parts(parts: Iterable[Part], spools: Spools, unpacking: UploadLimits) -> dict[str, SpooledFile]:
    samples: dict[str, SpooledFile] = {}
    for part in parts:
        found = {_path_of(part): part.file}
        if is_archive(part.file.head) and not is_sample(part.filename):
            archive = Archive(part.file, spools, unpacking)
            found = require_samples(archive.unpack(filter(is_sample, archive.paths)), part.filename)
        for path, file in found.items():
            add_file(samples, path, file)
    return samples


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
