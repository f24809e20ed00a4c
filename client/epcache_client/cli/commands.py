"""What `compile` and `pull` do. Each program parses its own flags, and says where its cache is."""

import contextlib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from epcache_base.problems import Problem
from epcache_client.cli.reports import show_result, warn_of
from epcache_client.http.cache_client import CacheClient, again_if_lost, save_answers, save_quantised
from epcache_client.local.input_files import Places, Uploads
from epcache_client.local.requests import pull_request
from epcache_client.local.saving.destination import Destination
from epcache_client.local.saving.file_sets import quantised_sets_of
from epcache_client.local.saving.updates import require_free
from epcache_client.protocol.builds import BatchRequest, Build, Result
from epcache_client.protocol.bundles import BundleRequest, refuse_name_with_buckets, request_for
from epcache_client.protocol.models import ResolveRequest
from epcache_client.protocol.spec import MachineBundleOptions, Verify
from epcache_client.terminal import Show, say


class Fetch(NamedTuple):
    """What a command asks for."""

    request: Build | BundleRequest | ResolveRequest
    uploads: Uploads
    originals: Collection[Path]
    """The user's own files, with links resolved. A result never replaces one."""

    @classmethod
    def of(cls, request: Build | BundleRequest | ResolveRequest, uploads: Uploads) -> "Fetch":
        """Return the fetch of a request whose files are all the user's own."""
        return cls(request, uploads, uploads.originals())

    def as_needed(self, given: Mapping[str, Any]) -> "Fetch":
        """Return the fetch of a bundle in place of that of a model with buckets. `given` has the typed options."""
        if not (isinstance(self.request, Build) and self.request.buckets):
            return self
        refuse_name_with_buckets(given.get("name"))
        return self._replace(request=request_for(self.request, given.get("share_weights")))


def pull_of(model: str, options: MachineBundleOptions, calibration: Places, output: Path) -> Fetch:
    """Return what `pull` asks for: what fits this machine or the target, of a path, a name or a digest."""
    request, uploads = pull_request(model, options, calibration)
    if request.folder:
        refuse_own_source(Path(model), output)
    return Fetch.of(request, uploads)


def fetch_and_save(
    fetch: Fetch,
    open_cache: Callable[[], contextlib.AbstractContextManager[CacheClient]],
    place: Destination,
    show: Show,
    quantised: Destination | None,
) -> Result:
    """Have a request answered from the cache or compiled, and save the result; in `quantised`, also that ONNX model."""
    request, uploads, originals = fetch
    # Both before a long compile. Only a version can ask for quantising by its defaults.
    if request.name and not getattr(request, "folder", None):
        require_free(place, request.name, originals)
    if quantised and uploads.files and not request.quantize:
        raise Problem("invalid_request", "--save-quantized is of no use without --quantize. Add that, or drop it.")
    with open_cache() as client:

        def ask(files: Mapping[str, Path]) -> Result:
            if isinstance(request, ResolveRequest):
                return client.resolve(request, files)
            if isinstance(request, BundleRequest):
                return client.build_bundle(request, files)
            return client.build(BatchRequest(builds=[request]), files)[0]

        def attempt() -> Result:
            result = uploads.send(ask)
            save_answers(client, [("", result)], place, originals, show)
            if quantised:
                save_quantised(client, result, quantised, originals, show)
            return result

        return again_if_lost(attempt)


def report(
    result: Result, require: Verify | None, place: Destination, quantised: Destination | None, as_json: bool
) -> None:
    """Warn of what a result lacks, and print it."""
    warn_of(result, require)
    if as_json:
        print(result.model_dump_json(indent=2, ensure_ascii=True))  # a pipe on Windows lacks most letters
    else:
        show_result(result, place.name_of("" if result.kind == "bundle" else result.files[0].name))
        if quantised:
            for saved in quantised_sets_of(result):
                say(f"The quantised ONNX model is {quantised.name_of(saved.path_of(saved.name))}.")


def refuse_own_source(source: Path, output: Path) -> None:
    """Raise `invalid_request` if a folder's bundle would be saved over it."""
    if source.resolve() == output.resolve():
        raise Problem("invalid_request", f"The result would replace its own source, {source}. Choose another -o.")
