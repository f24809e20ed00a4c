"""What `epcache compile`, `model push` and `pull` do with a model or a folder."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import typer

from epcache.cli import hub_source
from epcache.cli.local_files import LocalFiles
from epcache.cli.parameters import Place, split_options
from epcache.cli.terminal import progress
from epcache.config.settings import Settings
from epcache.uploads.selection import ReceivedFolder
from epcache_client.cli.commands import Fetch, fetch_and_save, pull_of, refuse_own_source, report
from epcache_client.local.saving.destination import Destination
from epcache_client.local.saving.folder import Folder
from epcache_client.protocol.bundles import BundleRequest
from epcache_client.protocol.models import BundlePublication, ModelVersion, Publication
from epcache_client.protocol.names import split_reference
from epcache_client.protocol.request_paths import check_paths
from epcache_client.protocol.spec import BundleOptions, MachineBundleOptions, Options, validated
from epcache_client.terminal import Show


class SourcePaths(NamedTuple):
    model: str
    """A model, an archive or a folder, here or on the Hub."""
    samples: Sequence[Path]
    inside: str | None = None
    """The choice of a model inside the archive."""
    reference: str | None = None


def compile_model(place: Place, paths: SourcePaths, given: dict[str, Any], output: str, as_json: bool) -> None:
    """Compile a model or a folder, or find it in the cache, save it in `output`, and print the result."""
    destination = open_destination(output, place.settings)
    if _is_folder(paths.model):
        refuse_own_source(Path(paths.model), Path(output))
    with progress() as show, contextlib.closing(LocalFiles(place.settings, show)) as files:
        fetch = _read(files, paths, given, show).as_needed(given)
        result = fetch_and_save(fetch, lambda: place.open(show), destination, show)
    report(result, fetch.request.require, destination, as_json)


def pull_model(place: Place, model: str, options: MachineBundleOptions, output: str, as_json: bool) -> None:
    """Save the artifact or bundle of `model` that fits this machine or the target in `output`, and print the result."""
    destination = open_destination(output, place.settings)
    with progress() as show:
        result = fetch_and_save(pull_of(model, options, Path(output)), lambda: place.open(show), destination, show)
    report(result, options.require, destination, as_json)


def push_model(
    place: Place, model: str, samples: Sequence[Path], reference: str, given: dict[str, Any], aliases: list[str]
) -> ModelVersion:
    """Upload a model or a folder as the version `reference`, with `given` as its defaults, and move `aliases` to it."""
    split_reference(reference)
    with progress() as show, contextlib.closing(LocalFiles(place.settings, show)) as files:
        request, by_digest, _ = _read(files, SourcePaths(model, samples), given, show)
        publication: Publication | BundlePublication
        if isinstance(request, BundleRequest):
            publication = validated(BundlePublication, request.values_of(BundlePublication) | {"aliases": aliases})
        else:
            split_options(given)[1].refuse_for_one_model(model)  # whether buckets share is up to each machine
            publication = validated(Publication, request.values_of(Publication) | {"aliases": aliases})
        check_paths(publication)
        with place.open(show) as client:
            return client.publish(reference, publication, by_digest)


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
        folder = files.folder(root, paths.samples, of_folder.omit)
        return Fetch(bundle_request(folder, options, of_folder), folder.by_digest(), files.originals)
    of_folder.refuse_for_one_model(paths.model, has_buckets=bool(options.buckets))
    source = files.source(_local_path(paths.model, show), paths.inside, paths.samples)
    if paths.reference:
        source = source.with_reference(files.source(_local_path(paths.reference, show), None, []))
    return Fetch(source.build(options), source.by_digest(), files.originals)


def bundle_request(source: ReceivedFolder, options: Options, own: BundleOptions) -> BundleRequest:
    """Return the request to build a folder with these options."""
    return validated(BundleRequest, options.values_of(Options) | own.values_of(BundleOptions) | source.fields())


def _is_folder(model: str) -> bool:
    return hub_source.is_folder(model) if model.startswith("hf://") else Path(model).is_dir()


def _local_path(model: str, show: Show) -> Path:
    return hub_source.fetch(model, show) if model.startswith("hf://") else Path(model)
