"""What `epcache compile`, `matrix`, `pull` and `model push` do."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

from ep_context import package as model_package
from epcache.app.backend import CacheBackend
from epcache.cli import hub_source
from epcache.cli.local_files import LocalFiles
from epcache.cli.matrix_file import MatrixBuild, read_matrix
from epcache.cli.parameters import Place
from epcache.cli.reports import show_result
from epcache.cli.saving import Destination, open_destination, save
from epcache.cli.terminal import progress
from epcache.domain.errors import Problem
from epcache_client.api import again_if_lost
from epcache_client.model_wire import ModelVersion, Publication
from epcache_client.names import split_reference
from epcache_client.proof_gaps import warn_of_gap
from epcache_client.pulling import pull_request
from epcache_client.spec import DEFAULT_TOOLCHAIN, MachineOptions, Options, validated
from epcache_client.terminal import Show
from epcache_client.wire import BatchRequest, BatchResult, CompileResult

SourcePaths = tuple[str, str | None, Sequence[Path]]
"""The model or archive, the choice of a model inside the archive, and the samples."""
_SavedResults = dict[PurePosixPath, tuple[str, CompileResult]]
"""By the model's path in the destination, the name of its build and its result."""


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
        destination.check(PurePosixPath(str(batch.builds[0].name)), files.originals)
        with place.open(show) as backend:
            result = _get_and_save(backend, lambda: backend.build(batch, source.by_digest())[0], destination, show)
    _report(result, options, destination, as_json)


def compile_matrix(place: Place, matrix: Path, output: str, as_json: bool, *, package: bool, force: bool) -> None:
    """Compile every build of a matrix file, save each in `output`/TARGET, and print the results."""
    destination = open_destination(output, place.settings)
    entries, share_weights = read_matrix(matrix)
    with progress() as show, contextlib.closing(LocalFiles(place.settings, show)) as files:
        source_of = functools.cache(files.source)  # entries share models, which are unpacked and parsed once
        sources = [source_of(entry.model, None, tuple(entry.samples)) for entry in entries]
        builds = [source.build(entry.options) for source, entry in zip(sources, entries, strict=True)]
        for build in builds:
            build.force |= force
        batch = BatchRequest(builds=builds, share_weights=share_weights)
        by_digest = {digest: path for source in sources for digest, path in source.by_digest().items()}
        with place.open(show) as backend:

            def attempt() -> _SavedResults:
                by_path = _by_path(entries, backend.build(batch, by_digest))
                for model in by_path:
                    destination.check(model, files.originals)
                for model, (_, result) in by_path.items():
                    save(backend, result, destination, model.parent, show)
                return by_path

            saved = again_if_lost(attempt)
    required = {entry.build: entry.options.require for entry in entries}
    for name, result in saved.values():
        warn_of_gap(result, required[name])
    if package:
        manifest = model_package.manifest(
            model_package.Variant(build, model.parent.name, model, result.provider, result.device, result.compatibility)
            for model, (build, result) in saved.items()
        )
        destination.write(PurePosixPath(model_package.MANIFEST), [manifest], len(manifest))
    if as_json:
        print(BatchResult(results=[result for _, result in saved.values()]).model_dump_json(indent=2))
        return
    for model, (_, result) in saved.items():
        show_result(result, destination.name_of(model))


def pull_model(place: Place, model: str, options: MachineOptions, output: str, as_json: bool) -> None:
    """Save the artifact of `model` that fits this machine or the target in `output`, and print the result."""
    destination = open_destination(output, place.settings)
    with progress() as show:
        request, files = pull_request(model, options)
        destination.check(PurePosixPath(str(request.name)), [path.resolve() for path in files.values()])
        with place.open(show) as backend:
            result = _get_and_save(backend, lambda: backend.resolve(request, files), destination, show)
    _report(result, options, destination, as_json)


def push_model(place: Place, paths: SourcePaths, reference: str, options: Options, aliases: list[str]) -> ModelVersion:
    """Upload a model as the version `reference`, with `options` as its defaults, and move `aliases` to it."""
    split_reference(reference)
    with progress() as show, contextlib.closing(LocalFiles(place.settings, show)) as files:
        source = files.source(_local_path(paths[0], show), *paths[1:])
        fields = source.build(options).values_of(Publication) | {"aliases": aliases}
        with place.open(show) as backend:
            return backend.publish(reference, validated(Publication, fields), source.by_digest())


def _get_and_save(
    backend: CacheBackend, get: Callable[[], CompileResult], destination: Destination, show: Show
) -> CompileResult:
    def attempt() -> CompileResult:
        result = get()
        save(backend, result, destination, PurePosixPath(), show)
        return result

    return again_if_lost(attempt)


def _report(result: CompileResult, options: Options, destination: Destination, as_json: bool) -> None:
    warn_of_gap(result, options.require)
    if as_json:
        print(result.model_dump_json(indent=2))
    else:
        show_result(result, destination.name_of(PurePosixPath(result.model)))


def _local_path(model: str, show: Show) -> Path:
    return hub_source.fetch(model, show) if model.startswith("hf://") else Path(model)


def _by_path(entries: Sequence[MatrixBuild], results: Sequence[CompileResult]) -> _SavedResults:
    by_path: _SavedResults = {}
    for entry, result in zip(entries, results, strict=True):
        toolchain = "" if entry.options.toolchain == DEFAULT_TOOLCHAIN else f"@{entry.options.toolchain}"
        model = PurePosixPath(PurePosixPath(result.target + toolchain).name, result.model)
        # An alias and its target may both be listed.
        if by_path.setdefault(model, (entry.build, result))[1].files != result.files:
            raise Problem("invalid_matrix", f"Two builds would both be saved as {model}. Rename one.")
    return by_path
