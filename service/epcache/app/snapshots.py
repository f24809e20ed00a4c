"""Find the snapshot that a tag, a commit or a digest stands for. Nothing here ever starts a compile."""

import contextlib
import re
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar, cast

from epcache.app.bundles import Bundler
from epcache.app.devices import reference_for, require_served
from epcache.app.submission import Submitter
from epcache.domain import oci
from epcache.domain.downloads import Download, blob_download, bytes_download, file_download
from epcache.domain.errors import Outage
from epcache.domain.snapshots import Selection, Snapshot, SnapshotForm, readings_of
from epcache.store.namespace.cache import Cache
from epcache.store.namespace.reader import read
from epcache_base.files import sha256_of_chunks
from epcache_base.problems import Problem, listing
from epcache_client.local.saving.file_sets import portable_set_of
from epcache_client.protocol.builds import Result
from epcache_client.protocol.bundles import BundleResult
from epcache_client.protocol.layout import SOURCE_NAME
from epcache_client.protocol.models import ModelVersion, ResolveRequest
from epcache_client.protocol.names import LATEST, is_reference
from epcache_client.protocol.spec import DEFAULT_TOOLCHAIN, validated

_KEEP_SECONDS, _MAX_KEPT = 2, 256
_MISSES = ("not_built", "unknown_target", "unknown_toolchain")
_Value = TypeVar("_Value")


class UnhashedError(Exception):
    """An image has a layer that has yet to be read for its digest."""


class _Unwritten(NamedTuple):
    selection: Selection
    form: SnapshotForm
    layers: Mapping[str, str | None]
    namespace: str


class RecentSnapshots:
    """A download asks for each file by itself, and a folder's snapshot takes as long as the folder is large."""

    def __init__(self) -> None:
        self._kept: tuple[object, dict[object, Any]] = None, {}
        self.unwritten = deque[_Unwritten](maxlen=_MAX_KEPT)
        """The digests that were handed out while the index could not be written."""

    def get(self, cache: Cache, key: object, make: Callable[[], _Value]) -> _Value:
        """Return what `make` does, or what it did a moment ago if the index has not changed since."""
        moment, kept = (cache.store.database.revision(), time.monotonic() // _KEEP_SECONDS), self._kept
        if kept[0] != moment or len(kept[1]) >= _MAX_KEPT:
            self._kept = kept = moment, {}
        if (cache.namespace, key) not in kept[1]:
            kept[1][cache.namespace, key] = make()
        return cast(_Value, kept[1][cache.namespace, key])


class Snapshots:
    """The snapshots that one caller may have."""

    def __init__(
        self, submitter: Submitter, cache: Cache, recent: RecentSnapshots, machine: str | None, *, is_device: bool
    ) -> None:
        self._submitter = submitter
        self._cache = cache
        self._recent = recent
        self._machine = machine
        self._is_device = is_device

    def by_revision(self, name: str, revision: str) -> Snapshot:
        """Return the snapshot of `TAG--TARGET` or of a commit. Raises `not_built`, which says what is built."""
        if re.fullmatch("[0-9a-f]{40}", revision):
            for snapshot, _ in self._having(name, revision):
                if snapshot.commit == revision:
                    return snapshot
            raise _outdated(name, f"the commit {revision}")
        problems = []
        for selection in readings_of(name, revision):
            try:
                self.version(selection.reference)
            except Outage:
                raise
            except Problem as problem:
                problems.append(problem)
            else:
                return self.chosen(selection)
        if self._is_device or len(problems) > 1:
            raise problems[0]
        raise self._miss(Selection(name, LATEST, ""), f"{revision!r} is not TAG--TARGET.")

    def chosen(self, selection: Selection) -> Snapshot:
        """Return the snapshot of a tag and a target. Raises `not_built`, which says what is built."""
        if not selection.target:
            raise self._miss(selection, f"Add the target, as in {selection.tag}--TARGET.")
        try:
            return self._snapshot(selection)
        except Problem as problem:
            if not _is_miss(problem):
                raise
            raise self._miss(selection, problem.detail) from None

    def if_built(self, selection: Selection) -> Snapshot | None:
        """Return the snapshot of a tag and a target; None if there is none that the caller may have."""
        try:
            return self._snapshot(selection)
        except Problem as problem:
            if _is_miss(problem) or problem.code in ("forbidden", "not_found"):
                return None
            raise

    def version(self, reference: str) -> ModelVersion:
        """Return the version that the caller gets for `NAME:TAG`."""
        own = reference_for(self._cache, reference, self._machine, is_device=self._is_device)
        return self._recent.get(self._cache, own, lambda: self._cache.models.get(own or reference))

    def built(self, name: str, tag: str) -> list[Selection]:
        """Return what a tag is built for, with the version's own defaults."""
        artifacts = self._cache.artifacts_of([self.version(f"{name}:{tag}")])
        places = {(each.target, each.spec.get("toolchain", DEFAULT_TOOLCHAIN)) for each in artifacts}
        found: dict[str, Selection] = {}
        for place in (*sorted({(target, None) for target, _ in places}), *sorted(places)):
            if snapshot := self.if_built(selection := Selection(name, tag, *place)):
                found.setdefault(snapshot.result.key, selection)
        return list(found.values())

    def references(self, name: str | None = None) -> list[str]:
        """Return `NAME:ALIAS` for each alias that the caller may name, and a bare `NAME` for `latest`."""
        aliases = [f"{each.name}:{each.alias}" for each in self._cache.releases.aliases(name) if each.alias != LATEST]
        names = [] if self._is_device else [name] if name else self._cache.models.names()
        return sorted([*names, *aliases])

    def note_commit(self, snapshot: Snapshot) -> str:
        """Return a snapshot's commit, by which it can be asked for from now on."""
        commit = snapshot.commit
        self._recent.get(self._cache, (commit, "commit"), lambda: self._note(snapshot, "commit", {commit: None}))
        return commit

    def layout(self, snapshot: Snapshot, form: SnapshotForm, *, may_hash: bool) -> oci.Layout:
        """Return a snapshot's OCI form, whose digests can be asked for from now on. Raises `UnhashedError`."""

        def make() -> oci.Layout:
            if form == "image":
                return self._image(snapshot, may_hash=may_hash)
            layout = oci.files_layout(snapshot)
            self._note(snapshot, form, dict.fromkeys(layout.by_digest))
            return layout

        return self._recent.get(self._cache, (snapshot.commit, form), make)

    def by_digest(self, name: str, digest: str) -> tuple[Snapshot, oci.Content]:
        """Return a manifest or a blob of a snapshot that has been pulled by its tag. Raises `not_found`."""
        for snapshot, form in self._having(name, digest):
            with contextlib.suppress(UnhashedError):
                if content := self.layout(snapshot, form, may_hash=False).by_digest.get(digest):
                    return snapshot, content
        raise _outdated(name, f"the digest sha256:{digest}")

    def _note(self, snapshot: Snapshot, form: SnapshotForm, layers: Mapping[str, str | None]) -> None:
        try:
            self._cache.snapshot_digests.note(snapshot, form, layers)
        except OSError:  # a full disk must not hold up a download
            if (
                entry := _Unwritten(snapshot.selection, form, layers, self._cache.namespace)
            ) not in self._recent.unwritten:
                self._recent.unwritten.append(entry)

    def _unwritten(self, name: str) -> list[_Unwritten]:
        own = (self._cache.namespace, name)
        return [each for each in list(self._recent.unwritten) if (each.namespace, each.selection.name) == own]

    def _having(self, name: str, digest: str) -> Iterator[tuple[Snapshot, SnapshotForm]]:
        noted = self._cache.snapshot_digests.find(name, digest) if is_reference(name) else []
        for selection, form in (*noted, *(each[:2] for each in self._unwritten(name) if digest in each.layers)):
            if snapshot := self.if_built(selection):
                yield snapshot, form

    def _snapshot(self, selection: Selection) -> Snapshot:
        exact = selection._replace(tag=self.version(selection.reference).version)
        snapshot = self._recent.get(self._cache, exact, lambda: self._resolve(exact))
        if self._is_device:
            require_served(self._cache, snapshot.result.key)
        return snapshot

    def _resolve(self, selection: Selection) -> Snapshot:
        def on_miss() -> None:
            toolchain = f" --toolchain {selection.toolchain}" if selection.toolchain else ""
            pull = f"`epcache pull {selection.reference} --target {selection.target}{toolchain}`"
            raise Problem("not_built", f"{selection.reference} is not built for {selection.target}. {pull} builds it.")

        fields = {"model": selection.reference, "target": selection.target, "toolchain": selection.toolchain}
        request = validated(ResolveRequest, fields | {"name": SOURCE_NAME})
        result = cast(Result, self._submitter.resolve(self._cache, request, on_miss))
        indexes = portable_set_of(result).contents.items()
        files = downloads_of(self._cache, result) | {path: bytes_download(cast(bytes, each)) for path, each in indexes}
        return Snapshot(selection._replace(target=result.target), result.portable(), dict(sorted(files.items())))

    def _image(self, snapshot: Snapshot, *, may_hash: bool) -> oci.Layout:
        cache, layers = self._cache, oci.layers_of(snapshot)
        tars = {each.download.etag: each.download for each in layers}
        with contextlib.ExitStack() as stack:
            if may_hash:  # of the processes of a fleet, one reads the blobs and the others wait for its rows
                stack.enter_context(cache.store.locks.hold(f"image:{cache.namespace}:{snapshot.commit}"))
            digests = cache.snapshot_digests.of_layers(snapshot.selection.name, tars)
            for each in self._unwritten(snapshot.selection.name):
                digests |= {etag: digest for digest, etag in each.layers.items() if etag in tars and etag}
            for etag in tars.keys() - digests.keys():
                if not may_hash:
                    raise UnhashedError
                with read(cache, tars[etag], range(tars[etag].size)) as chunks:
                    digests[etag] = sha256_of_chunks(chunks)
            layout, etags = oci.image_layout(layers, digests), {digest: etag for etag, digest in digests.items()}
            self._note(snapshot, "image", {digest: etags.get(digest) for digest in layout.by_digest})
        return layout

    def _miss(self, selection: Selection, cause: str) -> Problem:
        built = [each.revision for each in self.built(selection.name, selection.tag)]
        said = f"These are built: {listing(built)}." if built else f"{selection.reference} is built for no target."
        problem = Problem("not_built", f"{cause} {said}", built=built)
        self._cache.faults.add_to(problem, self.version(selection.reference).source.digests())
        return problem


def downloads_of(cache: Cache, result: Result) -> dict[str, Download]:
    """Return each stored file of a result in the separate form, with its self-tests, by path."""
    if isinstance(result, BundleResult):
        return Bundler(cache).downloads(result)
    stored, (artifact,) = cache.servable(result.key), result.artifacts().values()
    files = {file.name: file_download(stored, file.name, embed=False) for file in result.files}
    if artifact.self_test and stored.self_test:
        files[artifact.self_test.name] = blob_download(stored.self_test)
    return files


def _is_miss(problem: Problem) -> bool:
    return problem.code in _MISSES or problem.is_rejection


def _outdated(name: str, what: str) -> Problem:
    causes = "Its files may have been disproved, repaired, evicted or deleted, or this token may not have them."
    return Problem("not_found", f"{name!r} does not have {what}. {causes} Ask by TAG--TARGET.")
