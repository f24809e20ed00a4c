"""What `epcache compile` and `model push` do with a folder, and how a bundle is shown."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from epcache.cli import hub_source
from epcache.cli.local_files import LocalFiles, sample_files
from epcache.cli.parameters import Place
from epcache.cli.reports import describe_share, show_result
from epcache.cli.saving import open_destination, save
from epcache.cli.terminal import progress, table
from epcache.uploads.selection import ReceivedFolder
from epcache_client.http.client import again_if_lost
from epcache_client.local.folder import list_folder
from epcache_client.protocol.bundles import BundleRequest, BundleResult
from epcache_client.protocol.models import BundlePublication, ModelVersion
from epcache_client.protocol.patterns import split_scope
from epcache_client.protocol.proof_gaps import refuse_own_source, warn_of_bundle
from epcache_client.protocol.spec import BundleOptions, Options, Verify, validated
from epcache_client.terminal import Show, say, size

_CACHE = {"miss": "compiled", "joined": "compiled by another request", "hit": "found in the cache"}


def is_folder(model: str) -> bool:
    """Return whether a command's argument names a folder, here or on the Hub."""
    return hub_source.is_folder(model) if model.startswith("hf://") else Path(model).is_dir()


def compile_folder(
    place: Place, folder: str, samples: Sequence[Path], options: Options, own: BundleOptions, output: str, as_json: bool
) -> None:
    """Compile a folder's models or find them in the cache, save the bundle in `output`, and print it."""
    destination = open_destination(output, place.settings)
    refuse_own_source(Path(folder), Path(output))
    with progress() as show, contextlib.closing(LocalFiles(place.settings, show)) as files:
        source = read_folder(files, _local_folder(folder, own, show), samples, own)
        request = bundle_request(source, options, own)
        with place.open(show) as backend:

            def attempt() -> BundleResult:
                bundle = backend.build_bundle(request, source.by_digest())
                save(backend, [("", bundle)], destination, files.originals, show)
                return bundle

            saved = again_if_lost(attempt)
    report_bundle(saved, options.require, destination.name_of(""), as_json)


def push_folder(
    place: Place, folder: str, samples: Sequence[Path], reference: str, fields: dict[str, object], own: BundleOptions
) -> ModelVersion:
    """Upload a folder as the version `reference`. `fields` are its aliases and its defaults."""
    with progress() as show, contextlib.closing(LocalFiles(place.settings, show)) as files:
        source = read_folder(files, _local_folder(folder, own, show), samples, own)
        publication = validated(BundlePublication, fields | own.values_of(BundleOptions) | source.fields())
        with place.open(show) as backend:
            return backend.publish(reference, publication, source.by_digest())


def read_folder(files: LocalFiles, root: Path, samples: Sequence[Path], own: BundleOptions) -> ReceivedFolder:
    """Hash a folder's files and the samples, each of which is `PATH` or `PATTERN:PATH`."""
    listed = {path: files.describe(file) for path, file in list_folder(root, own.omit).files.items()}
    by_scope: dict[str, list[Path]] = {}
    for pattern, path in (split_scope(str(each)) for each in samples):
        by_scope.setdefault(f"{pattern}:" if pattern else "", []).append(Path(path))
    named = {
        scope + name: files.describe(file) for scope, paths in by_scope.items() for name, file in sample_files(paths)
    }
    return ReceivedFolder(listed, named)


def bundle_request(source: ReceivedFolder, options: Options, own: BundleOptions) -> BundleRequest:
    """Return the request to build a folder with these options."""
    return validated(BundleRequest, options.values_of(Options) | own.values_of(BundleOptions) | source.fields())


def report_bundle(bundle: BundleResult, require: Verify | None, folder: str, as_json: bool) -> None:
    """Warn of what is unproven or failed, and print a bundle that was saved in `folder`."""
    warn_of_bundle(bundle, require)
    if as_json:
        print(bundle.model_dump_json(indent=2))
    else:
        show_bundle(bundle, folder)


def show_bundle(bundle: BundleResult, folder: str) -> None:
    """Print the report of each model that was compiled just now, and then a line for every model."""
    for path, result in bundle.models.items():
        if result.cache != "hit":
            show_result(result, f"{folder}/{path}")
    total = size(sum(file.size for file in bundle.files))
    say(f"Wrote {folder} for {bundle.target} ({bundle.cache}): {len(bundle.files)} files, {total}.")
    rows = [("bundle", bundle.key)]
    for path, result in bundle.models.items():
        report = result.report
        graph = f"partitions: {report.partitions}, nodes on the CPU: {report.nodes_on_cpu}"
        share = f", with {text} on the target" if (text := describe_share(report)) else ""
        rows.append((path, f"{_CACHE[result.cache]}{share}; verified: {report.proof.verified}; {graph}"))
    rows += [(path, "carried over, as it was not chosen") for path in bundle.excluded]
    rows += [(path, f"carried over, as it failed ({each.code})") for path, each in bundle.failed.items()]
    table(rows, "  ")


def _local_folder(folder: str, own: BundleOptions, show: Show) -> Path:
    return hub_source.fetch_folder(folder, own.omit, show) if folder.startswith("hf://") else Path(folder)
