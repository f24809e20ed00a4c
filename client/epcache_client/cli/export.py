"""What `export` does, in both programs."""

import contextlib
import json
import posixpath
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from epcache_base.problems import Problem, listing
from epcache_client.cli.reports import warn_of
from epcache_client.http.cache_client import CacheClient, again_if_lost, download_with
from epcache_client.local.downloads import Download, download_into
from epcache_client.local.onnx_file import inputs_of, with_constants
from epcache_client.local.requests import resolve_request
from epcache_client.local.saving.file_sets import FileSet, file_set_of
from epcache_client.local.saving.folder import Folder
from epcache_client.local.saving.packages import SOURCE_FOLDER, genai_entry, package_of
from epcache_client.local.saving.updates import save_results
from epcache_client.protocol.builds import File, Result
from epcache_client.protocol.layout import GENAI_CONFIG, SOURCE_NAME, for_model, is_model
from epcache_client.protocol.models import ModelVersion
from epcache_client.protocol.names import split_reference
from epcache_client.protocol.spec import MachineBundleOptions, validated
from epcache_client.sessions.source.stated_inputs import constants_for
from epcache_client.terminal import Show, say, size, table


def export(
    open_cache: Callable[[], contextlib.AbstractContextManager[CacheClient]],
    reference: str,
    targets: Sequence[str],
    given: Mapping[str, Any],
    output: str,
    show: Show,
    *,
    with_source: bool,
) -> list[Result]:
    """Save a version's result for each target as a package in the folder `output`. A miss is compiled."""
    split_reference(reference)
    options = validated(MachineBundleOptions, given)
    if "://" in output:
        raise Problem("invalid_request", f"A package is a folder on this machine, and {output} is none.")
    place = Folder(Path(output), links_equal_files=True)
    with open_cache() as client:
        version = client.model(reference)  # once, so that an alias that moves meanwhile cannot mix two
        if with_source and not version.files:
            detail = f"{reference} gives devices no source for the CPU's variant."
            raise Problem("forbidden", f"{detail} Add --no-source, or use a token with the scope 'read'.")

        def attempt() -> list[Result]:
            results = _results_of(client, version, targets, given)
            if not with_source and any(each.routings() for each in results):
                detail = "A model with buckets comes with its source, for the inputs that no graph takes."
                raise Problem("invalid_request", f"{detail} Drop --no-source, or fix its size with --dim.")
            source = _source_of(client, version, results, options, show) if with_source else None
            package = package_of(version, results, source)
            # With several targets, that would keep a build which can choose from doing so.
            if len(results) == 1 and (config := next((f for f in results[0].files if f.name == GENAI_CONFIG), None)):
                with _downloaded(client, config, show) as path:
                    package = package.with_contents({GENAI_CONFIG: genai_entry(path.read_bytes(), results[0].target)})
            _save(client, package, results, place, show)
            return results

        return again_if_lost(attempt)


def report_export(results: Sequence[Result], output: str, *, with_source: bool, as_json: bool) -> None:
    """Warn of what the results lack, and print them."""
    for result in results:
        warn_of(result, None)
        if not with_source and (kept := result.uncompiled()):
            say(f"epcache: warning: {result.target} has the source of {listing(kept)}, uncompiled.", error=True)
    if as_json:
        print(json.dumps({"results": [each.model_dump(mode="json") for each in results]}, indent=2))
        return
    say(f"Wrote {results[0].version} to {output}.")
    rows = [(each.target, size(sum(file.size for file in each.files_to_test())), each.key) for each in results]
    table(rows + [(SOURCE_FOLDER, "the source", "")] * with_source, "  ")


def _results_of(
    client: CacheClient, version: ModelVersion, targets: Sequence[str], given: Mapping[str, Any]
) -> list[Result]:
    """Return the result of each `TARGET` or `TARGET--TOOLCHAIN`. Each has a folder of its target's name."""
    found: dict[str, Result] = {}
    for target, _, toolchain in (each.partition("--") for each in targets):
        fields = {**given, "name": SOURCE_NAME, "target": target} | ({"toolchain": toolchain} if toolchain else {})
        result = client.resolve(resolve_request(version.reference, None, fields), {})
        if found.setdefault(result.target, result).key != result.key or result.target.lower() == SOURCE_FOLDER:
            detail = f"Two variants would both be saved as {result.target}, or as the source's {SOURCE_FOLDER!r}."
            raise Problem("invalid_request", f"{detail} Export them to two folders.")
    return list(found.values())


def _source_of(
    client: CacheClient, version: ModelVersion, results: Sequence[Result], options: MachineBundleOptions, show: Show
) -> FileSet:
    """Return the source with the inputs that the compiled variants have, so without those that are fixed."""
    source, fix, fixed = file_set_of(version), version.defaults.fix | options.fix, {}
    sizes = options if options.dims or options.shapes else version.defaults
    uncompiled = results[0].uncompiled()
    for file in (each for each in version.files if fix and is_model(each.name) and each.name not in uncompiled):
        with _downloaded(client, file, show) as model:
            inputs = inputs_of(model)
            if own := {name: value for name, value in for_model(fix, file.name).items() if name in inputs}:
                dims, shapes = for_model(sizes.dims, file.name), for_model(sizes.shapes, file.name)
                fixed[file.name] = with_constants(model, constants_for(model, own, {}, dims, shapes))
    return replace(source, files=[each for each in source.files if each.name not in fixed]).with_contents(fixed)


@contextlib.contextmanager
def _downloaded(client: CacheClient, file: File, show: Show) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        download_into(path := Path(scratch, posixpath.basename(file.name)), file, client.download, show)
        yield path


def _save(client: CacheClient, package: FileSet, results: Sequence[Result], place: Folder, show: Show) -> None:
    owners = {file.url: result for result in results for file in result.files_to_test()}
    owner: Result | None = None

    def write(fetch: Download) -> None:
        def fetch_noting_owner(file: File, offset: int) -> Iterator[bytes]:
            nonlocal owner
            owner = owners.get(file.url)
            return fetch(file, offset)

        save_results([package], place, fetch_noting_owner, show)

    download_with(client, write, lambda: [[place.local_path("")], place.staged_files()], lambda: owner)
