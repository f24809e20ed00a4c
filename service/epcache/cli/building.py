"""What `epcache compile` and `epcache matrix` do."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from ep_context.package import Variant, write_manifest
from epcache.cli.backend import open_backend
from epcache.cli.local_files import LocalFiles
from epcache.cli.matrix_file import read_matrix
from epcache.cli.saving import check_destination, save
from epcache.cli.terminal import progress
from epcache.problems import Problem
from epcache.settings import Settings
from epcache.wire import DEFAULT_TOOLCHAIN, Answer, Options, Order


def compile_model(
    settings: Settings,
    server: str | None,
    paths: tuple[Path, str | None, Sequence[Path]],
    options: Options,
    output: Path,
) -> Answer:
    """`paths` are the model or archive, the choice of a model inside the archive, and the samples."""
    with progress() as show, contextlib.closing(LocalFiles(settings, show)) as files:
        source = files.source(*paths)
        build = source.build(options)
        check_destination(output / str(build.name), files.originals)
        with open_backend(settings, server, show) as backend:
            (answer,) = backend.build(Order(builds=[build]), source.by_digest())
            save(backend, answer, output, show)
    return answer


def compile_matrix(
    settings: Settings, server: str | None, matrix: Path, output: Path, *, package: bool, force: bool
) -> list[tuple[Answer, Path]]:
    """Each answer with the folder that it was saved in."""
    cells, share_weights = read_matrix(matrix)
    with progress() as show, contextlib.closing(LocalFiles(settings, show)) as files:
        sources = [files.source(cell.model, None, cell.samples) for cell in cells]
        builds = [source.build(cell.options) for source, cell in zip(sources, cells, strict=True)]
        for build in builds:
            build.force |= force
        by_digest = {digest: path for source in sources for digest, path in source.by_digest().items()}
        with open_backend(settings, server, show) as backend:
            answers = backend.build(Order(builds=builds, share_weights=share_weights), by_digest)
            saved: dict[Path, tuple[str, Answer]] = {}
            for cell, answer in zip(cells, answers, strict=True):
                toolchain = "" if cell.options.toolchain == DEFAULT_TOOLCHAIN else f"@{cell.options.toolchain}"
                model = Path(Path(answer.target + toolchain).name, answer.model)
                check_destination(output / model, files.originals)
                # An alias and its target may both be listed.
                if saved.setdefault(model, (cell.build, answer))[1].files != answer.files:
                    raise Problem("invalid_matrix", f"Two builds would both be saved as {model}. Rename one.")
            for model, (_, answer) in saved.items():
                save(backend, answer, output / model.parent, show)
    if package:
        variants = (
            Variant(build, model.parent.name, model, answer.provider, answer.device, answer.compatibility)
            for model, (build, answer) in saved.items()
        )
        write_manifest(output, variants)
    return [(answer, output / model.parent) for model, (_, answer) in saved.items()]
