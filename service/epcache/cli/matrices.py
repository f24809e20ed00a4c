"""What `epcache matrix` does."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from epcache.cli import lock_file
from epcache.cli.builds import bundle_request, open_destination
from epcache.cli.local_files import LocalFiles
from epcache.cli.matrix_file import MatrixBuild, read_matrix
from epcache.cli.parameters import AnyClient, Place
from epcache.cli.terminal import progress, table_or_json
from epcache_base.digests import digest_of
from epcache_base.paths import is_portable, require_portable
from epcache_base.problems import Problem
from epcache_client.cli.reports import show_result, warn_of
from epcache_client.http.cache_client import again_if_lost, save_answers
from epcache_client.http.client import Client
from epcache_client.local.saving.destination import Destination
from epcache_client.local.saving.file_sets import FileSet
from epcache_client.local.saving.records import is_compiled_by_epcache
from epcache_client.protocol import package as model_package
from epcache_client.protocol.builds import BatchRequest, Build, CompileResult, Result
from epcache_client.protocol.bundles import BundleRequest, request_for
from epcache_client.protocol.spec import DEFAULT_TOOLCHAIN
from epcache_client.terminal import say

_ByPath = dict[PurePosixPath, tuple[MatrixBuild, Result]]
"""By the path of the model or the folder in the destination."""


class MatrixFlags(NamedTuple):
    package: bool
    force: bool
    locked: bool
    lock: Path | None


def compile_matrix(place: Place, matrix: Path, output: str, flags: MatrixFlags, as_json: bool) -> None:
    """Compile every build of a matrix file or fetch what is locked, save each in `output`/TARGET, and print them."""
    destination, lock = open_destination(output, place.settings), flags.lock or lock_file.lock_beside(matrix)
    entries, share_weights = read_matrix(matrix)
    with progress() as show, contextlib.closing(LocalFiles(place.settings, show)) as files:
        sources = _Sources(files)
        if flags.locked:
            locked = lock_file.read_lock(lock, entries)
            _require_locked_sources(entries, locked, sources)
            _refuse_folders_in_package(entries, [each.kind == "bundle" for each in locked], flags)
        else:
            _refuse_folders_in_package(
                entries, [each.model.is_dir() or bool(each.options.buckets) for each in entries], flags
            )
            requests = [sources.request(each) for each in entries]
            for request in requests:
                request.force |= flags.force
        with place.open(show) as client:

            def get() -> list[Result]:
                if flags.locked:
                    return [lock_file.fetch_locked(client, *pair) for pair in zip(entries, locked, strict=True)]
                return _build(client, entries, requests, share_weights, sources.by_digest)

            def attempt() -> tuple[list[Result], _ByPath]:
                results = get()
                by_path = _by_path(entries, results)
                placed = [(_folder_of(path, result), result) for path, (_, result) in by_path.items()]
                package = [_package_manifest(by_path, destination)] if flags.package else []
                save_answers(client, placed, destination, files.originals, show, package)
                return results, by_path

            results, saved = again_if_lost(attempt)
    if not flags.locked:
        rows = zip(entries, map(_source_digest, requests), results, strict=True)
        _write_lock(lock, [lock_file.locked_build(*row) for row in rows], is_demanded=flags.lock is not None)
    _report(saved, destination, as_json)


class _Sources:
    """Entries share models and folders, each of which is unpacked, parsed and hashed once."""

    def __init__(self, files: LocalFiles) -> None:
        self._files = files
        self._source_of = functools.cache(files.source)
        self.by_digest: dict[str, Path] = {}

    def request(self, entry: MatrixBuild) -> Build | BundleRequest:
        if entry.model.is_dir():
            folder = self._files.folder(entry.model, entry.inputs, entry.bundle.omit)
            self.by_digest |= folder.by_digest()
            return bundle_request(folder, entry.options.model_copy(update={"name": None}), entry.bundle)
        entry.bundle.model_copy(update={"share_weights": None}).refuse_for_one_model(str(entry.model))
        source = self._source_of(entry.model, None, entry.inputs)
        self.by_digest |= source.by_digest()
        return request_for(source.build(entry.options), entry.bundle.share_weights)


def _source_digest(request: Build | BundleRequest) -> str:
    # Calibration data counts only if there is any, so that a lock file from before it could be given still holds.
    fields = {"model", "files", "folder", "samples"} | ({"calibration"} if request.calibration else set())
    return digest_of(request.model_dump(include=fields))


def _require_locked_sources(
    entries: Sequence[MatrixBuild], locked: Sequence[lock_file.LockedBuild], sources: _Sources
) -> None:
    for entry, each in zip(entries, locked, strict=True):
        if entry.model.exists():  # a machine that only ships the results need not have it
            lock_file.require_same_source(each, _source_digest(sources.request(entry)))


def _refuse_folders_in_package(entries: Sequence[MatrixBuild], is_folder: Sequence[bool], flags: MatrixFlags) -> None:
    if flags.package and any(is_folder):
        build = entries[is_folder.index(True)].build
        raise Problem(
            "invalid_matrix", f"A model package is of single models, and {build!r} gives a folder. Drop --package."
        )


def _build(
    client: AnyClient,
    entries: Sequence[MatrixBuild],
    requests: Sequence[Build | BundleRequest],
    share_weights: bool,
    files: dict[str, Path],
) -> list[Result]:
    """Return the result of each request. After a failure, the others are still built, and so are cached."""
    results: dict[int, Result] = {}
    failures: list[Problem] = []
    bundles = {n: each for n, each in enumerate(requests) if isinstance(each, BundleRequest)}
    builds = {n: each for n, each in enumerate(requests) if isinstance(each, Build)}
    # A server gets all its jobs before any is waited for, so that its workers have them at once.
    submitted = {}
    if isinstance(client, Client):
        for position, request in bundles.items():
            with _collecting([]):  # `build_bundle` raises it again
                submitted[position] = client.submit_bundle(request, files)
    if builds:
        with _collecting(failures):
            batch = BatchRequest(builds=list(builds.values()), share_weights=share_weights)
            results.update(zip(builds, client.build(batch, files), strict=True))
    for position, request in bundles.items():
        with _collecting(failures, f"{entries[position].build} for {request.target}: "):
            if isinstance(client, Client) and position in submitted:
                results[position] = client.wait_for_bundle(submitted[position])
            else:
                results[position] = client.build_bundle(request, files)
    if len(failures) > 1:
        detail = " ".join(each.detail for each in failures)
        raise Problem("matrix_failed", detail, failures=[each.document() for each in failures])
    if failures:
        raise failures[0]
    return [results[position] for position in range(len(requests))]


@contextlib.contextmanager
def _collecting(failures: list[Problem], label: str = "") -> Iterator[None]:
    """Add a build's rejection to `failures`. Any other problem would strike the next build too, and is raised."""
    try:
        yield
    except Problem as problem:
        if not problem.is_rejection:
            raise
        problem.detail = label + problem.detail
        failures.append(problem)


def _by_path(entries: Sequence[MatrixBuild], results: Sequence[Result]) -> _ByPath:
    by_path: _ByPath = {}
    for entry, result in zip(entries, results, strict=True):
        toolchain = "" if entry.options.toolchain == DEFAULT_TOOLCHAIN else f"@{entry.options.toolchain}"
        name = result.model if isinstance(result, CompileResult) else str(entry.options.name)[: -len(".onnx")]
        path = PurePosixPath(PurePosixPath(result.target + toolchain).name, name)
        # An alias and its target may both be listed.
        if by_path.setdefault(path, (entry, result))[1].files != result.files:
            raise Problem("invalid_matrix", f"Two builds would both be saved as {path}. Rename one.")
    require_portable(map(str, by_path))
    return by_path


def _folder_of(path: PurePosixPath, result: Result) -> str:
    return str(path.parent if isinstance(result, CompileResult) else path)


def _package_manifest(saved: _ByPath, destination: Destination) -> FileSet:
    def is_ours(content: bytes) -> bool:
        models = model_package.models_in(content)
        return bool(models) and all(is_portable(path) and is_compiled_by_epcache(destination, path) for path in models)

    variants = [
        model_package.Variant.of(result, entry.build, path.parent, path.name) for path, (entry, result) in saved.items()
    ]
    contents = {model_package.MANIFEST: model_package.manifest(model_package.in_order(variants))}
    return FileSet(model_package.MANIFEST, is_earlier_version=is_ours).with_contents(contents)


def _write_lock(path: Path, builds: list[lock_file.LockedBuild], *, is_demanded: bool) -> None:
    try:
        lock_file.write_lock(path, builds)
    except OSError as error:
        detail = f"The lock file {path} is not written: {error.strerror or error}. Name another with --lock-file."
        if is_demanded:
            raise Problem("invalid_lock", detail) from None
        # A matrix file may well be on a read-only mount.
        say(f"epcache: warning: {detail}", error=True)


def _report(saved: _ByPath, destination: Destination, as_json: bool) -> None:
    for path, (entry, result) in saved.items():
        warn_of(result, entry.options.require)
        if not as_json:
            show_result(result, destination.name_of(str(path)))
    if as_json:
        results, bundles = (
            [each for _, each in saved.values() if each.kind == kind] for kind in ("artifact", "bundle")
        )
        table_or_json([], {"results": results} | ({"bundles": bundles} if bundles else {}), as_json)
