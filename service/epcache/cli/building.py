"""What `epcache compile` and `model push` do with one model, and what `pull` does."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from epcache.app.backend import CacheBackend
from epcache.cli import folders, hub_source
from epcache.cli.local_files import LocalFiles
from epcache.cli.parameters import Place
from epcache.cli.reports import show_result
from epcache.cli.saving import open_destination, save
from epcache.cli.terminal import progress
from epcache_client.http.client import again_if_lost
from epcache_client.local.resolve_request import pull_request
from epcache_client.local.saving.destination import Destination
from epcache_client.local.saving.updates import require_free
from epcache_client.protocol.builds import BatchRequest, CompileResult
from epcache_client.protocol.bundles import BundleResult
from epcache_client.protocol.models import ModelVersion, Publication
from epcache_client.protocol.proof_gaps import refuse_own_source, warn_of_gap
from epcache_client.protocol.request_paths import check_paths
from epcache_client.protocol.spec import MachineBundleOptions, Options, validated
from epcache_client.terminal import Show

SourcePaths = tuple[str, str | None, Sequence[Path]]
"""The model or archive, the choice of a model inside the archive, and the samples."""
_Result = CompileResult | BundleResult


def compile_model(
    place: Place, paths: SourcePaths, options: Options, output: str, as_json: bool, *, reference: str | None = None
) -> None:
    """Compile one model or find it in the cache, save it in `output`, and print the result."""
    destination = open_destination(output, place.settings)
    with progress() as show, contextlib.closing(LocalFiles(place.settings, show)) as files:
        source = files.source(_local_path(paths[0], show), *paths[1:])
        if reference:
            source = source.with_reference(files.source(_local_path(reference, show), None, []))
        batch = BatchRequest(builds=[source.build(options)])
        require_free(destination, str(batch.builds[0].name), files.originals)
        with place.open(show) as backend:
            result = _get_and_save(
                backend, lambda: backend.build(batch, source.by_digest())[0], destination, files.originals, show
            )
    _report(result, options, destination, as_json)


def pull_model(place: Place, model: str, options: MachineBundleOptions, output: str, as_json: bool) -> None:
    """Save the artifact or bundle of `model` that fits this machine or the target in `output`, and print the result."""
    destination = open_destination(output, place.settings)
    with progress() as show:
        request, files = pull_request(model, options)
        sources = {path.resolve() for path in files.values()}
        if request.folder:
            refuse_own_source(Path(model), Path(output))
        else:
            require_free(destination, str(request.name), sources)
        with place.open(show) as backend:
            result = _get_and_save(backend, lambda: backend.resolve(request, files), destination, sources, show)
    _report(result, options, destination, as_json)


def push_model(place: Place, paths: SourcePaths, reference: str, options: Options, aliases: list[str]) -> ModelVersion:
    """Upload a model as the version `reference`, with `options` as its defaults, and move `aliases` to it."""
    with progress() as show, contextlib.closing(LocalFiles(place.settings, show)) as files:
        source = files.source(_local_path(paths[0], show), *paths[1:])
        fields = source.build(options).values_of(Publication) | {"aliases": aliases}
        publication = validated(Publication, fields)
        check_paths(publication)
        with place.open(show) as backend:
            return backend.publish(reference, publication, source.by_digest())


def _get_and_save(
    backend: CacheBackend, get: Callable[[], _Result], destination: Destination, sources: Collection[Path], show: Show
) -> _Result:
    def attempt() -> _Result:
        result = get()
        save(backend, [("", result)], destination, sources, show)
        return result

    return again_if_lost(attempt)


def _report(result: _Result, options: Options, destination: Destination, as_json: bool) -> None:
    if isinstance(result, BundleResult):
        folders.report_bundle(result, options.require, destination.name_of(""), as_json)
        return
    warn_of_gap(result, options.require)
    if as_json:
        print(result.model_dump_json(indent=2))
    else:
        show_result(result, destination.name_of(result.model))


def _local_path(model: str, show: Show) -> Path:
    return hub_source.fetch(model, show) if model.startswith("hf://") else Path(model)
