"""What clients send and get back for a folder of models."""

from collections.abc import Callable
from datetime import datetime
from typing import Any, Literal, Self

from pydantic import Field
from typing_extensions import override

from epcache_base.problems import Problem
from epcache_client.protocol.buckets import BucketedModel
from epcache_client.protocol.builds import AcceptedJob, Build, CompileResult, Files, ProblemDocument, Result, StoredFile
from epcache_client.protocol.layout import INDEX_FILE, source_layout, without
from epcache_client.protocol.spec import BundleOptions, Open, OpenModel, Options, validated
from epcache_client.protocol.verification import Verified, least_of


def _if_known() -> Any:
    """Return a field that is written only if it is set, so that an earlier release's index keeps its bytes."""
    return Field(default=None, exclude_if=lambda value: value is None)


class FolderSource(BundleOptions):
    """A folder's files, by the SHA-256 under which they were uploaded."""

    folder: Files = Field(min_length=1)
    """Every file, by its path."""
    samples: Files = {}
    """Inputs for the proofs. One that is named `PATTERN:NAME` is for some models only."""
    calibration: Files = {}
    """Real inputs to quantise with, named likewise. A file of the folder that is one of them is left out."""

    def kept_files(self) -> dict[str, str]:
        """Return the files that are neither omitted nor calibration data."""
        private = set(self.calibration.values())
        return {path: digest for path, digest in without(self.folder, self.omit).items() if digest not in private}

    def digests(self) -> set[str]:
        """Return the SHA-256 of every file that is needed."""
        return {*self.kept_files().values(), *self.samples.values(), *self.calibration.values()}


class BundleRequest(FolderSource, Options):
    """One folder for one target. In a table or in `cpu`, a name `PATTERN:NAME` is for some models only."""

    unsupported_options = {
        "name": "the models of a folder keep their paths",
        "decoder_graph": "a folder has all its graphs",
    }


def refuse_name_with_buckets(name: str | None) -> None:
    """Raise `invalid_request` if a user has named a result that has buckets."""
    if name:
        raise Problem(
            "invalid_request", "With buckets the result is a folder, whose model is model.onnx. Drop the name."
        )


def request_for(build: Build, share_weights: bool | None = None) -> Build | BundleRequest:
    """Return the build itself or, if its result has to be a bundle, the request for that."""
    return folder_of_one(build, share_weights) if build.buckets else build


def folder_of_one(build: Build, share_weights: bool | None = None) -> BundleRequest:
    """Return the request for a folder that holds only the build's model.

    The model always has the same name there, so that commands, hooks and machines all ask for the same bundle.
    """
    if build.reference:
        raise Problem("invalid_request", "A reference is for one graph, and buckets make several. Drop one of the two.")
    own = {"folder": source_layout(build.model, build.files), "name": None, "share_weights": share_weights}
    return validated(BundleRequest, build.values_of(Options, FolderSource) | own)


class IndexedModel(OpenModel):
    key: str
    provider_options: dict[str, str]
    files: list[str]
    """The paths of the model and its blobs."""
    verified: Open[Verified] | None = _if_known()
    """What the server has shown and, in a sidecar's folder, that machine. Earlier releases did not record it."""
    self_test: str | None = _if_known()
    """Its path."""


class BundleIndex(OpenModel):
    """The contents of `epcache.json`, which tells an application how to open the folder that it lies in."""

    format: int = 1
    key: str
    target: str
    provider: str
    device: str
    provider_options: dict[str, str]
    verified: Open[Verified] | None = _if_known()
    """The least of the models'."""
    models: dict[str, IndexedModel | None]
    """By path. Null for one that is still its source."""
    buckets: dict[str, BucketedModel] | None = _if_known()
    """For each model that has a graph for each size, by the path of its source."""
    files: list[StoredFile]


class BundleResult(Result):
    kind: Literal["bundle"] = "bundle"
    models: dict[str, CompileResult]
    """Those that are compiled, by path."""
    excluded: list[str]
    failed: dict[str, ProblemDocument]
    """These and the excluded models are carried over as they are."""
    verified: dict[str, Open[Verified]] = {}
    """What the server had shown of each model when the bundle was put together. Earlier releases did not record it."""
    buckets: dict[str, BucketedModel] = {}
    """The models that have a graph for each size among the `models`. Each is also carried over, for other sizes."""
    url: str

    @override
    def artifacts(self) -> dict[str, CompileResult]:
        return self.models

    @override
    def failures(self) -> dict[str, ProblemDocument]:
        return self.failed

    @override
    def uncompiled(self) -> list[str]:
        return [*self.excluded, *self.failed]

    @override
    def routings(self) -> dict[str, BucketedModel]:
        return self.buckets

    @override
    def with_options(self, change: Callable[[dict[str, str]], dict[str, str]]) -> Self:
        models = {path: each.with_options(change) for path, each in self.models.items()}
        return self.model_copy(update={"provider_options": change(self.provider_options), "models": models})

    def joined(self) -> Self:
        """Return the result as it is for a request that waited on another's job."""
        models = {
            path: each.model_copy(update={"cache": "joined"}) if each.cache == "miss" else each
            for path, each in self.models.items()
        }
        return self.model_copy(update={"models": models, "cache": "hit" if self.cache == "hit" else "joined"})


class PendingBundle(AcceptedJob):
    kind: Literal["bundle"] = "bundle"
    bundle: str
    """Once the job has ended, this address has the bundle, or says which models failed."""
    key: str

    def adopt_bundle(self, result: BundleResult) -> BundleResult:
        """Return what the address gave, as it is for this request."""
        return (result.joined() if self.cache == "joined" else result).model_copy(update={"version": self.version})


class BundleSummary(OpenModel):
    key: str
    title: str
    """The named model, the folder's name, or the paths of the models."""
    target: str
    artifacts: list[str]
    used_at: datetime
    pinned: bool
    failed: list[str] = []
    """The paths of the models that could not be compiled, and are carried over."""
    disproved: bool = False
    """One of its artifacts is, so it is not served."""
    cursor: str | None = None
    """Continues the listing after it."""


class BundleList(OpenModel):
    bundles: list[BundleSummary]
    """By default, in the order of their keys."""


def index_file(result: BundleResult) -> bytes:
    """Return a bundle's `epcache.json`. It is never stored, since a repair changes the files that it lists."""
    return index_of(result).model_dump_json(indent=2).encode() + b"\n"


def index_of(result: BundleResult) -> BundleIndex:
    """Return what a bundle's `epcache.json` says."""
    models: dict[str, IndexedModel | None] = dict.fromkeys([*result.excluded, *result.failed, *result.buckets])
    for path, each in result.models.items():
        paths = [file.name for file in each.files_at(path)]
        verified, self_test = (
            least_of([result.verified[path]]) if path in result.verified else None,
            each.self_test_at(path),
        )
        models[path] = IndexedModel(
            key=each.key,
            provider_options=each.provider_options,
            files=paths,
            verified=verified,
            self_test=self_test.name if self_test else None,
        )
    return BundleIndex(
        **result.model_dump(include={"key", "target", "provider", "device", "provider_options"}),
        verified=least_of(result.verified.values()) if result.verified else None,
        models=dict(sorted(models.items())),
        buckets=result.buckets or None,
        files=[StoredFile(**file.model_dump(exclude={"url"})) for file in result.files if file.name != INDEX_FILE],
    )
