"""What the commands, the sidecar and `session` do with any cache: a server's, or the service's own on this machine."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol, TypeVar

from epcache_base.problems import Problem
from epcache_client.http.deltas.download import SeedGroups
from epcache_client.local.downloads import Download
from epcache_client.local.saving.destination import Destination
from epcache_client.local.saving.file_sets import FileSet, file_set_of, quantised_sets_of
from epcache_client.local.saving.updates import save_results
from epcache_client.protocol.builds import (
    BatchRequest,
    CompileResult,
    File,
    Result,
)
from epcache_client.protocol.bundles import BundleRequest, BundleResult
from epcache_client.protocol.models import ModelVersion, ResolveRequest
from epcache_client.terminal import Show

_Result = TypeVar("_Result")


class CacheClient(Protocol):
    """The methods of `Client` that the commands and the sidecar share. The service has them for its own cache too."""

    def build(self, order: BatchRequest, files: Mapping[str, Path], /) -> list[CompileResult]: ...
    def build_bundle(self, request: BundleRequest, files: Mapping[str, Path], /) -> BundleResult: ...
    def resolve(self, request: ResolveRequest, files: Mapping[str, Path], /) -> Result: ...
    def request(self, request: ResolveRequest, files: Mapping[str, Path], /) -> object: ...
    def model(self, reference: str, /) -> ModelVersion: ...
    def download(self, file: File, offset: int, /) -> Iterator[bytes]: ...
    def check(self, key: str, /) -> None: ...
    def check_bundle(self, key: str, /) -> None: ...
    def check_copy(self, key: str, digests: Iterable[str], /) -> None: ...

    def _transfer(self, write: Callable[[Download], None], seeds: SeedGroups, /) -> None:
        """Call `write` with the cheapest way to download, which may copy from `seeds`. It is no public method."""


def download_with(
    client: CacheClient,
    write: Callable[[Download], None],
    seeds: SeedGroups,
    owner: Callable[[], Result | ModelVersion | None],
) -> None:
    """Call `write` with the way to download from `client`.

    After a wrong digest, the stored files of the download's `owner` are checked, so that damage is rebuilt. If they are
    whole, they are downloaded once more, with nothing copied from `seeds`.
    """
    try:
        client._transfer(write, seeds)
    except Problem as problem:
        if problem.code != "digest_mismatch":
            raise
        if isinstance(answer := owner(), Result):
            (client.check_bundle if answer.kind == "bundle" else client.check)(answer.key)
        write(client.download)


def save_answers(
    client: CacheClient,
    answers: Sequence[tuple[str, Result | ModelVersion]],
    destination: Destination,
    sources: Collection[Path],
    show: Show,
    others: Sequence[FileSet] = (),
) -> None:
    """Save each answer in its folder of `destination`, together with `others`, and replace none of the `sources`."""
    placed = [(file_set_of(answer, folder), answer) for folder, answer in answers]
    owners = {id(file): (saved.folder, answer) for saved, answer in placed for file in saved.files}
    folder, answer = answers[0]

    def write(fetch: Download) -> None:
        def fetch_noting_owner(file: File, offset: int) -> Iterator[bytes]:
            nonlocal folder, answer
            folder, answer = owners[id(file)]
            return fetch(file, offset)

        save_results([*(saved for saved, _ in placed), *others], destination, fetch_noting_owner, show, sources)

    def seeds() -> list[list[Path]]:
        # A matrix has the other targets' results beside the folder.
        places = filter(None, map(destination.local_path, dict.fromkeys([folder, ""])))
        return [*([place] for place in places), destination.staged_files()]

    download_with(client, write, seeds, lambda: answer)


def save_quantised(
    client: CacheClient, result: Result, destination: Destination, sources: Collection[Path], show: Show
) -> list[str]:
    """Save a result's quantised ONNX models in `destination`, and return their paths there."""
    sets = quantised_sets_of(result)

    def seeds() -> list[list[Path]]:
        return [[*filter(None, [destination.local_path("")])], destination.staged_files()]

    download_with(client, lambda fetch: save_results(sets, destination, fetch, show, sources), seeds, lambda: result)
    return [each.path_of(each.name) for each in sets]


def again_if_lost(attempt: Callable[[], _Result]) -> _Result:
    """Call `attempt`, and once more if its job lost its workers, or its result was lost before the download."""
    try:
        return attempt()
    except Problem as problem:
        if problem.code not in ("not_found", "digest_mismatch", "disproved", "workers_changed"):
            raise
    return attempt()


def why_disproved(check_copy: Callable[[str, list[str]], None], copies: Mapping[str, list[str]]) -> str | None:
    """Return what `check_copy` has against any of these copies, given by key and digests; None if it has nothing."""
    try:
        for key, digests in copies.items():
            check_copy(key, digests)
    except Problem as problem:
        if problem.code == "disproved":
            return problem.detail
        raise
    return None
