"""What `epcache compile`, `model push` and `pull` do with a model or a folder."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import typer

from epcache.cli import hub_source
from epcache.cli.local_files import InputPaths, LocalFiles
from epcache.cli.parameters import Place, split_options
from epcache.cli.terminal import progress
from epcache.config.settings import Settings
from epcache.uploads.selection import ReceivedFolder
from epcache_client.cli.commands import Fetch, fetch_and_save, pull_of, refuse_own_source, report
from epcache_client.local.input_files import Uploads
from epcache_client.local.saving.destination import Destination
from epcache_client.local.saving.folder import Folder
from epcache_client.protocol.bundles import BundleRequest
from epcache_client.protocol.input_data import check_quantising
from epcache_client.protocol.models import BundlePublication, ModelVersion, Publication
from epcache_client.protocol.names import split_reference
from epcache_client.protocol.request_paths import check_paths
from epcache_client.protocol.spec import BundleOptions, MachineBundleOptions, Options, validated
from epcache_client.terminal import Show


class SourcePaths(NamedTuple):
    model: str
    """A model, an archive or a folder, here or on the Hub."""
    inputs: InputPaths
    inside: str | None = None
    """The choice of a model inside the archive."""
    reference: str | None = None


class Outputs(NamedTuple):
    """Folders or buckets."""

    result: str
    quantised: str | None

    def open(self, settings: Settings) -> tuple[Destination, Destination | None]:
        """Return the destination of each."""
        quantised = open_destination(self.quantised, settings) if self.quantised else None
        return open_destination(self.result, settings), quantised


def compile_model(place: Place, paths: SourcePaths, given: dict[str, Any], outputs: Outputs, as_json: bool) -> None:
    """Compile a model or a folder, or find it in the cache, save it, and print the result."""
    destination, quantised = outputs.open(place.settings)
    if _is_folder(paths.model):
        refuse_own_source(Path(paths.model), Path(outputs.result))
    # Before a model is downloaded and hashed.
    check_quantising(given | {"calibration": paths.inputs.calibration, "reference": paths.reference})
    with progress() as show, contextlib.closing(LocalFiles(place.settings, show)) as files:
        fetch = _read(files, paths, given, show).as_needed(given)
        result = fetch_and_save(fetch, lambda: place.open(show), destination, show, quantised)
    report(result, fetch.request.require, destination, quantised, as_json)


def pull_model(
    place: Place,
    model: str,
    options: MachineBundleOptions,
    calibration: Sequence[Path],
    outputs: Outputs,
    as_json: bool,
) -> None:
    """Save the artifact or bundle of `model` that fits this machine or the target, and print the result."""
    destination, quantised = outputs.open(place.settings)
    with progress() as show:
        fetch = pull_of(model, options, calibration, Path(outputs.result))
        result = fetch_and_save(fetch, lambda: place.open(show), destination, show, quantised)
    report(result, options.require, destination, quantised, as_json)


def push_model(
    place: Place, model: str, inputs: InputPaths, reference: str, given: dict[str, Any], release: dict[str, Any]
) -> ModelVersion:
    """Upload a model or a folder as the version `reference`, with `given` as its defaults. See `Release`."""
    split_reference(reference)
    with progress() as show, contextlib.closing(LocalFiles(place.settings, show)) as files:
        request, uploads, _ = _read(files, SourcePaths(model, inputs), given, show)
        publication: Publication | BundlePublication
        if isinstance(request, BundleRequest):
            publication = validated(BundlePublication, request.values_of(BundlePublication) | release)
        else:
            split_options(given)[1].refuse_for_one_model(model)  # whether buckets share is up to each machine
            publication = validated(Publication, request.values_of(Publication) | release)
        check_paths(publication)
        with place.open(show) as client:
            return client.publish(reference, publication, uploads.files)


def open_destination(output: str, settings: Settings) -> Destination:
    """Return the bucket or the folder that `output` names."""
    if "://" not in output:
        return Folder(Path(output))
    from epcache.cli.output_bucket import OutputBucket

    return OutputBucket(output, settings)


def _read(files: LocalFiles, paths: SourcePaths, given: dict[str, Any], show: Show) -> Fetch:
    options, of_folder = split_options(given)
    if _is_folder(paths.model):
        if paths.inside or paths.reference:
            raise typer.BadParameter("--model and --reference are for one model. In a folder, --include chooses models")
        is_remote = paths.model.startswith("hf://")
        root = hub_source.fetch_folder(paths.model, of_folder.omit, show) if is_remote else Path(paths.model)
        folder = files.folder(root, paths.inputs, of_folder.omit)
        return Fetch(bundle_request(folder, options, of_folder), Uploads(folder.by_digest()), files.originals)
    of_folder.refuse_for_one_model(paths.model, has_buckets=bool(options.buckets))
    source = files.source(_local_path(paths.model, show), paths.inside, paths.inputs)
    if paths.reference:
        source = source.with_reference(files.source(_local_path(paths.reference, show), None, InputPaths()))
    return Fetch(source.build(options), Uploads(source.by_digest()), files.originals)


def bundle_request(source: ReceivedFolder, options: Options, own: BundleOptions) -> BundleRequest:
    """Return the request to build a folder with these options."""
    return validated(BundleRequest, options.values_of(Options) | own.values_of(BundleOptions) | source.fields())


def _is_folder(model: str) -> bool:
    return hub_source.is_folder(model) if model.startswith("hf://") else Path(model).is_dir()


def _local_path(model: str, show: Show) -> Path:
    return hub_source.fetch(model, show) if model.startswith("hf://") else Path(model)
