"""Among the files that were sent, find the model or the folder of models, the weights and the inputs."""

import posixpath
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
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
from epcache_client.protocol.input_data import InputKind, is_at, is_input_file, require_inputs, without_calibration
from epcache_client.protocol.layout import is_junk, is_model, split_scope
from epcache_client.protocol.request_paths import check_paths
from epcache_client.protocol.spec import Options, default_name, validated

Fetch = Callable[[Collection[str]], dict[str, SpooledFile]]
"""Returns the files at these paths."""
_T = TypeVar("_T")
_TEST_DATA = re.compile(r"test_data_set_\d+/input_\d+\.pb")


@dataclass(frozen=True)
class ReceivedSource:
    name: str
    model: SpooledFile
    files: Mapping[str, SpooledFile]
    samples: Mapping[str, SpooledFile]
    calibration: Mapping[str, SpooledFile] = field(default_factory=dict)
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
            "samples": _digests_of(self.samples),
            "calibration": _digests_of(self.calibration),
            "reference": self.reference._digests() if self.reference else None,
        }
        build = validated(Build, fields)
        check_paths(build)
        return build

    def by_digest(self) -> dict[str, Path]:
        """Return where each file is on disk, by its SHA-256."""
        files = (self.model, *self.files.values(), *self.samples.values(), *self.calibration.values())
        own = {file.digest: file.path for file in files}
        return (self.reference.by_digest() if self.reference else {}) | own

    def _digests(self) -> dict[str, Any]:
        return {"model": self.model.digest, "files": _digests_of(self.files)}


def _digests_of(files: Mapping[str, SpooledFile]) -> dict[str, str]:
    return {name: file.digest for name, file in files.items()}


def find_models(paths: Collection[str], choice: str | None = None) -> list[str]:
    """Return the models among `paths`; with `choice`, the file at that path, or else the models whose path ends so."""
    models = sorted(filter(is_model, paths))
    if not choice:
        return models
    chosen_path = normal_path(choice)
    return [chosen_path] if chosen_path in paths else [path for path in models if path.endswith(f"/{chosen_path}")]


def select_source(
    parts: Sequence[Part],
    spools: Spools,
    settings: Settings,
    model: str | None,
    samples: str | None,
    calibration: Sequence[str] = (),
) -> ReceivedSource:
    """Unpack `parts`, and return the model with its weights, samples, calibration data and reference.

    `model`, `samples` and `calibration` are the user's choices among the paths; `samples` of "" means none. Raises
    `no_model` or `ambiguous_model`.
    """
    unpacking = UploadLimits(settings, "Unpacked, the upload")
    own = [part for part in parts if part.field not in ("reference", "calibration")]
    source = _select(own, spools, unpacking, model, samples, calibration)
    if data := [part for part in parts if part.field == "calibration"]:
        source = replace(source, calibration={**source.calibration, **_calibration_parts(data, spools, unpacking)})
    if reference := [part for part in parts if part.field == "reference"]:
        try:
            return source.with_reference(_select(reference, spools, unpacking, None, "", ()))
        except Problem as problem:
            if problem.code in ("no_model", "ambiguous_model"):
                sent = listing(part.filename for part in reference)
                problem.detail = f"The reference must be one .onnx with its weight files, or their archive: not {sent}."
            else:
                problem.detail = f"The reference cannot be used. {problem.detail}"
            raise
    return source


def _select(
    parts: Sequence[Part],
    spools: Spools,
    unpacking: UploadLimits,
    model: str | None,
    samples: str | None,
    calibration: Sequence[str],
) -> ReceivedSource:
    # A form of a whole folder may have junk such as `x:Zone.Identifier`, which is no reason to refuse it.
    parts = [part for part in parts if is_portable(part.filename) or not is_junk(normal_path(part.filename))]
    sent = [part for part in parts if not _is_sample_part(part)]
    files: dict[str, SpooledFile] = {}
    data: dict[str, SpooledFile] = {}
    if len(sent) == 1 and is_archive(sent[0].file.head):
        archive = Archive(sent[0].file, spools, unpacking)
        data = inputs_among("calibration", archive.paths, calibration, archive.unpack, spools, unpacking.settings)
        files = _needed_files(archive, unpacking.settings, model, samples)
    elif calibration:
        detail = "`calibration` in the query is a path in an archive. Send other data as the form field `calibration`."
        raise Problem("invalid_request", detail)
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

    chosen = _input_parts("samples", filter(_is_sample_part, parts), spools, unpacking)
    if samples:
        chosen |= require_inputs("samples", _samples_at(samples, files) or _samples_at(samples, beside), samples)
    elif samples is None and not chosen:
        chosen = {path: file for path, file in beside.items() if _TEST_DATA.fullmatch(path)}
    weights = {path: file for path, file in beside.items() if not is_input_file(path)}
    return ReceivedSource(model, files[model], weights, chosen, data)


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


def _is_sample_part(part: Part) -> bool:
    return part.field == "samples" or is_input_file(part.filename)


def _samples_at(place: str, files: Mapping[str, _T]) -> dict[str, _T]:
    chosen_path = normal_path(place)
    return {
        path: file
        for path, file in files.items()
        if path == chosen_path or (path.startswith(f"{chosen_path}/") and is_input_file(path))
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


def _calibration_parts(parts: Sequence[Part], spools: Spools, unpacking: UploadLimits) -> dict[str, SpooledFile]:
    """Return the inputs among a form's files, which may be all of a folder's."""
    usable = [each for each in parts if is_input_file(each.filename) or is_archive(each.file.head)]
    found = _input_parts("calibration", [each for each in usable if not is_junk(each.filename)], spools, unpacking)
    return require_inputs("calibration", found, ", ".join(part.filename for part in parts[:3]))


def _input_parts(
    kind: InputKind, parts: Iterable[Part], spools: Spools, unpacking: UploadLimits
) -> dict[str, SpooledFile]:
    inputs: dict[str, SpooledFile] = {}
    for part in parts:
        for path, file in _inputs_in(kind, _path_of(part), part.file, spools, unpacking).items():
            add_file(inputs, path, file)
    return inputs


def _inputs_in(
    kind: InputKind, name: str, file: SpooledFile, spools: Spools, unpacking: UploadLimits
) -> dict[str, SpooledFile]:
    """Return the input files of an archive, by their paths in it; or else the file itself, as `name`."""
    if is_input_file(name) or not is_archive(file.head):
        return {name: file}
    archive = Archive(file, spools, unpacking)
    return archive.unpack(require_inputs(kind, dict.fromkeys(filter(is_input_file, archive.paths)), name))


def inputs_among(
    kind: InputKind, paths: Collection[str], places: Iterable[str], fetch: Fetch, spools: Spools, settings: Settings
) -> dict[str, SpooledFile]:
    """Return the input files at some places among `paths`, by their names in a request.

    A place is `PATH` or `PATTERN:PATH`, of a file, a folder or an archive. Raises if one has no inputs.
    """
    found: dict[str, SpooledFile] = {}
    for entry in places:
        pattern, place = split_scope(entry)
        at, scope = normal_path(place), f"{pattern}:" if pattern else ""
        if at in paths and not is_input_file(at) and is_archive((file := fetch([at])[at]).head):
            inside = _inputs_in(kind, at, file, spools, UploadLimits(settings, f"Unpacked, {at}"))
            found |= {f"{scope}{at}/{path}": each for path, each in inside.items()}
        else:
            within = dict.fromkeys(path for path in paths if is_at(path, at) and is_input_file(path))
            found |= {scope + path: each for path, each in fetch(require_inputs(kind, within, place)).items()}
    return found


def carried_paths(paths: Iterable[str], calibration: Iterable[str]) -> list[str]:
    """Return a folder's paths without what is at the places of its calibration data, each as for `inputs_among`."""
    places = [normal_path(split_scope(entry)[1]) for entry in calibration]
    return list(without_calibration(dict.fromkeys(paths), places))


@dataclass(frozen=True)
class ReceivedFolder:
    files: Mapping[str, SpooledFile]
    inputs: Mapping[InputKind, Mapping[str, SpooledFile]]

    def fields(self) -> dict[str, Any]:
        """Return the fields of a `FolderSource` that name these files."""
        return {"folder": _digests_of(self.files), **{kind: _digests_of(each) for kind, each in self.inputs.items()}}

    def by_digest(self) -> dict[str, Path]:
        """Return where each file is on disk, by its SHA-256."""
        return {file.digest: file.path for files in (self.files, *self.inputs.values()) for file in files.values()}


def unpack_folder(
    archive: SpooledFile,
    spools: Spools,
    settings: Settings,
    places: Mapping[InputKind, Sequence[str]],
    omit: Sequence[str],
) -> ReceivedFolder:
    """Return an archive's files, with the samples and the calibration data that are at these `places` among them."""
    files = unpack(archive, spools, UploadLimits(settings, "Unpacked, the upload"), omit)

    def fetch(paths: Collection[str]) -> dict[str, SpooledFile]:
        return {path: files[path] for path in paths}

    inputs = {kind: inputs_among(kind, files, at, fetch, spools, settings) for kind, at in places.items()}
    return ReceivedFolder(fetch(carried_paths(files, places["calibration"])), inputs)
