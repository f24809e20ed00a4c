"""Save a command's results in the folder or the bucket that `-o` names."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from epcache.app.backend import CacheBackend
from epcache.config.settings import Settings
from epcache_base.problems import Problem
from epcache_client.http.client import with_deltas
from epcache_client.local.downloads import Download
from epcache_client.local.saving.destination import Destination
from epcache_client.local.saving.folder import Folder
from epcache_client.local.saving.results import Result, result_of
from epcache_client.local.saving.updates import save_results
from epcache_client.protocol.builds import CompileResult, File
from epcache_client.protocol.bundles import BundleResult
from epcache_client.terminal import Show


def open_destination(output: str, settings: Settings) -> Destination:
    """Return the bucket or the folder that `output` names."""
    if "://" not in output:
        return Folder(Path(output))
    from epcache.cli.output_bucket import OutputBucket

    return OutputBucket(output, settings)


def save(
    backend: CacheBackend,
    answers: Sequence[tuple[str, CompileResult | BundleResult]],
    destination: Destination,
    sources: Collection[Path],
    show: Show,
    others: Sequence[Result] = (),
) -> None:
    """Save each answer in its folder, together with `others`. After a wrong digest, the stored files are checked."""
    placed = [(result_of(answer, folder), answer) for folder, answer in answers]
    owners = {id(file): (result.folder, answer) for result, answer in placed for file in result.files}
    folder, answer = answers[0]

    def write(fetch: Download) -> None:
        def fetch_noting_owner(file: File, offset: int) -> Iterator[bytes]:
            nonlocal folder, answer
            folder, answer = owners[id(file)]
            return fetch(file, offset)

        save_results([*(result for result, _ in placed), *others], destination, fetch_noting_owner, show, sources)

    def seeds() -> list[list[Path]]:
        # A matrix has the other targets' results beside the folder.
        places = filter(None, map(destination.local_path, dict.fromkeys([folder, ""])))
        return [*([place] for place in places), destination.staged_files()]

    try:
        with_deltas(backend, seeds, write)
    except Problem as problem:
        if problem.code == "digest_mismatch":
            (backend.check_bundle if isinstance(answer, BundleResult) else backend.check)(answer.key)
        raise
