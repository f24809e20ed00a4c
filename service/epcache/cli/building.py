"""What `epcache compile`, `matrix`, `pull` and `model push` do."""

import contextlib
import functools
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from ep_context import package as model_package
from epcache.app.backend import open_backend
from epcache.cli.local_files import LocalFiles
from epcache.cli.matrix_file import Cell, read_matrix
from epcache.cli.saving import Destination, save
from epcache.cli.terminal import progress
from epcache.config.settings import Settings
from epcache.domain.errors import Problem
from epcache_client.api import again_if_lost
from epcache_client.model_wire import ModelVersion, Publication
from epcache_client.names import split_reference
from epcache_client.proof_gaps import warn_of_gap
from epcache_client.pulling import pull_request
from epcache_client.spec import DEFAULT_TOOLCHAIN, MachineOptions, Options, validated
from epcache_client.terminal import Show
from epcache_client.wire import BatchRequest, CompileResult

Paths = tuple[str, str | None, Sequence[Path]]
"""The model or archive, the choice of a model inside the archive, and the samples."""
Saved = dict[PurePosixPath, tuple[str, CompileResult]]
"""By the model's place in the destination, the name of its build and its answer."""


def compile_model(
    settings: Settings,
    server: str | None,
    paths: Paths,
    options: Options,
    destination: Destination,
) -> CompileResult:
    with progress() as show, contextlib.closing(LocalFiles(settings, show)) as files:
        source = files.source(_local_path(paths[0], show), *paths[1:])
        build = source.build(options)
        destination.check(PurePosixPath(str(build.name)), files.originals)
        with open_backend(settings, server, show) as backend:

            def attempt() -> CompileResult:
                (answer,) = backend.build(BatchRequest(builds=[build]), source.by_digest())
                save(backend, answer, destination, PurePosixPath(), show)
                return answer

            answer = again_if_lost(attempt)
    warn_of_gap(answer, options.require)
    return answer


def compile_matrix(
    settings: Settings, server: str | None, matrix: Path, destination: Destination, *, package: bool, force: bool
) -> Saved:
    cells, share_weights = read_matrix(matrix)
    with progress() as show, contextlib.closing(LocalFiles(settings, show)) as files:
        source_of = functools.cache(files.source)  # cells share models, which are unpacked and parsed once
        sources = [source_of(cell.model, None, tuple(cell.samples)) for cell in cells]
        builds = [source.build(cell.options) for source, cell in zip(sources, cells, strict=True)]
        for build in builds:
            build.force |= force
        by_digest = {digest: path for source in sources for digest, path in source.by_digest().items()}
        with open_backend(settings, server, show) as backend:

            def attempt() -> Saved:
                placed = _place(
                    cells, backend.build(BatchRequest(builds=builds, share_weights=share_weights), by_digest)
                )
                for model in placed:
                    destination.check(model, files.originals)
                for model, (_, answer) in placed.items():
                    save(backend, answer, destination, model.parent, show)
                return placed

            saved = again_if_lost(attempt)
    required = {cell.build: cell.options.require for cell in cells}
    for name, answer in saved.values():
        warn_of_gap(answer, required[name])
    if package:
        manifest = model_package.manifest(
            model_package.Variant(build, model.parent.name, model, answer.provider, answer.device, answer.compatibility)
            for model, (build, answer) in saved.items()
        )
        destination.write(PurePosixPath(model_package.MANIFEST), [manifest], len(manifest))
    return saved


def pull_model(
    settings: Settings, server: str | None, model: str, options: MachineOptions, destination: Destination
) -> CompileResult:
    with progress() as show:
        wish, files = pull_request(model, options)
        destination.check(PurePosixPath(str(wish.name)), [path.resolve() for path in files.values()])
        with open_backend(settings, server, show) as backend:

            def attempt() -> CompileResult:
                save(backend, answer := backend.resolve(wish, files), destination, PurePosixPath(), show)
                return answer

            answer = again_if_lost(attempt)
    warn_of_gap(answer, options.require)
    return answer


def push_model(
    settings: Settings, server: str | None, paths: Paths, reference: str, options: Options, aliases: list[str]
) -> ModelVersion:
    split_reference(reference)
    with progress() as show, contextlib.closing(LocalFiles(settings, show)) as files:
        source = files.source(_local_path(paths[0], show), *paths[1:])
        fields = source.build(options).values_of(Publication) | {"aliases": aliases}
        with open_backend(settings, server, show) as backend:
            return backend.publish(reference, validated(Publication, fields), source.by_digest())


def _local_path(model: str, show: Show) -> Path:
    if not model.startswith("hf://"):
        return Path(model)
    from epcache.cli import hub_source

    return hub_source.fetch(model, show)


def _place(cells: Sequence[Cell], answers: Sequence[CompileResult]) -> Saved:
    placed: Saved = {}
    for cell, answer in zip(cells, answers, strict=True):
        toolchain = "" if cell.options.toolchain == DEFAULT_TOOLCHAIN else f"@{cell.options.toolchain}"
        model = PurePosixPath(PurePosixPath(answer.target + toolchain).name, answer.model)
        # An alias and its target may both be listed.
        if placed.setdefault(model, (cell.build, answer))[1].files != answer.files:
            raise Problem("invalid_matrix", f"Two builds would both be saved as {model}. Rename one.")
    return placed
