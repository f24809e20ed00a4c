"""What `export` does, in both programs."""

import contextlib
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from epcache_base.problems import Problem, listing
from epcache_client.cli.reports import warn_of
from epcache_client.http.cache_client import CacheClient, again_if_lost, download_with
from epcache_client.local.downloads import Download, download_into
from epcache_client.local.onnx_file import with_constants
from epcache_client.local.requests import resolve_request
from epcache_client.local.saving.file_sets import FileSet, file_set_of
from epcache_client.local.saving.folder import Folder
from epcache_client.local.saving.packages import SOURCE_FOLDER, genai_entry, package_of
from epcache_client.local.saving.updates import save_results
from epcache_client.protocol.builds import File, Result
from epcache_client.protocol.bundles import BundleResult
from epcache_client.protocol.layout import GENAI_CONFIG, SOURCE_NAME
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
        if not with_source and (options.buckets or version.defaults.buckets):
            detail = "A model with buckets comes with its source, for the inputs that no graph takes."
            raise Problem("invalid_request", f"{detail} Drop --no-source, or push it with --dim in place of --buckets.")

        def attempt() -> list[Result]:
            exact, fields = f"{version.name}:{version.version}", {**given, "name": SOURCE_NAME}
            found = (client.resolve(resolve_request(exact, None, fields | {"target": each}), {}) for each in targets)
            results = list({result.target: result for result in found}.values())
            if any(result.target.lower() == SOURCE_FOLDER for result in results):
                raise Problem("invalid_request", f"The folder {SOURCE_FOLDER!r} is the source's. Rename that target.")
            source = _source_of(client, version, options, show) if with_source else None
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
        if not with_source and isinstance(result, BundleResult) and (kept := [*result.excluded, *result.failed]):
            say(f"epcache: warning: {result.target} has the source of {listing(kept)}, uncompiled.", error=True)
    if as_json:
        print(json.dumps({"results": [each.model_dump(mode="json") for each in results]}, indent=2))
        return
    say(f"Wrote {results[0].version} to {output}.")
    rows = [(each.target, size(sum(file.size for file in each.files_to_test())), each.key) for each in results]
    table(rows + [(SOURCE_FOLDER, "the source", "")] * with_source, "  ")


def _source_of(client: CacheClient, version: ModelVersion, options: MachineBundleOptions, show: Show) -> FileSet:
    """Return the source with the inputs that the compiled variants have, so without those that are fixed."""
    source, fix = file_set_of(version), version.defaults.fix | options.fix
    if version.bundle is not None or not fix:
        return source
    with _downloaded(client, version.files[0], show) as model:
        sizes = options if options.dims or options.shapes else version.defaults
        fixed = with_constants(model, constants_for(model, fix, {}, sizes.dims, sizes.shapes))
    return replace(source, files=source.files[:-1]).with_contents({SOURCE_NAME: fixed})


@contextlib.contextmanager
def _downloaded(client: CacheClient, file: File, show: Show) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        download_into(path := Path(scratch, file.name), file, client.download, show)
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
