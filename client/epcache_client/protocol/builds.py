"""What a client asks to have built, and the result or the job that it gets."""

import abc
import posixpath
from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    StringConstraints,
    model_validator,
)
from typing_extensions import override

from epcache_base.paths import normal_path
from epcache_base.problems import Problem
from epcache_client.protocol.buckets import BucketedModel
from epcache_client.protocol.reports import Report
from epcache_client.protocol.spec import (
    IN_A_REPLY,
    Open,
    OpenModel,
    Options,
    StrictModel,
)
from epcache_client.protocol.verification import SelfTestFiles
from epcache_client.vendors import vendor_named

MAX_BUILDS = 256
MAX_PARTS = 10_000
REPEAT_HEADER = "Epcache-Repeat"
"""Marks a request for builds that this client has asked for before, so that they are not counted twice."""
COUNTED_REFUSALS = ("not_built", "forbidden", "no_fit")
"""Those after which a machine falls back. Each is a miss."""
CACHED_HEADER = "Epcache-Cached"
"""The key of the result that a machine already has. The same answer again is no hit."""
TITLE_HEADER = "Epcache-Title"
"""What to list a model or a folder under that has no name, percent-encoded."""
MACHINE_HEADER = "Epcache-Machine"
"""A machine's id, which decides its side of a rollout."""


def _relative_paths(files: dict[str, str]) -> dict[str, str]:
    normal = {normal_path(path): digest for path, digest in files.items()}
    if len(normal) < len(files):
        raise ValueError("two paths name the same file")
    return normal


Digest = Annotated[str, StringConstraints(pattern="^[0-9a-fA-F]{64}$", to_lower=True)]
Files = Annotated[dict[str, Digest], AfterValidator(_relative_paths)]
Kind = Literal["artifact", "bundle"]
CacheState = Literal["miss", "joined", "hit"]
Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
ACTIVE: tuple[Status, ...] = ("queued", "running")


class Source(StrictModel):
    """A model's files, by the SHA-256 under which they were uploaded."""

    model: Digest
    files: Files = {}
    """Weight files, by the path that the model has for each."""
    samples: Files = {}
    """Inputs for the proof: `*.npz`, or `FOLDER/input_N.pb`."""
    calibration: Files = {}
    """Real inputs to quantise with, in the same forms. They are in the key, and never in a result."""

    def public(self) -> Self:
        """Return it as a reply shows it, to any token: with neither names nor digests of calibration data."""
        return self.model_copy(update={"calibration": {}})

    def digests(self) -> set[str]:
        """Return the SHA-256 of every file."""
        return {self.model, *self.files.values(), *self.samples.values(), *self.calibration.values()}


class ReferenceModel(StrictModel):
    """The files of a model to compare with, as in `Source`."""

    model: Digest
    files: Files = {}


class Build(Source, Options):
    """One model for one target."""

    reference: ReferenceModel | None = None
    """The float model that this one was quantised from. The proof then says what quantising cost. It is in no key."""

    def digests(self) -> set[str]:
        """Return the SHA-256 of every file, those of the reference included."""
        others = [self.reference.model, *self.reference.files.values()] if self.reference else []
        return super().digests().union(others)

    @model_validator(mode="after")
    def _compares_outputs(self) -> Self:
        if self.reference and self.verify == "load":
            raise ValueError("a reference is of no use with verify=load, which compares nothing; drop one")
        return self


class BatchRequest(StrictModel):
    """The builds of one job."""

    builds: list[Build] = Field(min_length=1, max_length=MAX_BUILDS)
    share_weights: bool = False
    """Compile the builds of one target as a group with one blob, on the targets that can."""

    def public(self) -> Self:
        """Return it as a reply shows it."""
        return self.model_copy(update={"builds": [build.public() for build in self.builds]})

    def digests(self) -> set[str]:
        """Return the SHA-256 of every file of every build."""
        return {digest for build in self.builds for digest in build.digests()}


class StoredFile(OpenModel):
    name: str
    size: int
    sha256: str


class File(StoredFile):
    url: str


class SelfTest(File):
    """A zip of a few inputs and the source's outputs for them, in ONNX's layout of test data."""

    tolerance: float = 0
    """The request's own, which counts where it is larger than an output's."""


class Result(OpenModel):
    """What a request gets: the artifact of one model, or the bundle of a folder. Callers need not tell which."""

    kind: Kind
    key: str
    cache: Open[CacheState]
    """`miss`: this request compiled. `joined`: it waited on another's compile. `hit`: all of it was there."""
    target: str
    platform: str
    provider: str
    device: str
    provider_options: dict[str, str]
    """What to open a model with."""
    compatibility: str | None
    files: list[File]
    """Saved under their names, these are all that ONNX Runtime needs. A bundle's `epcache.json` is its first."""
    tar: str
    version: str | None = None
    """`NAME:VERSION`, if a machine has asked for a named model."""

    @abc.abstractmethod
    def artifacts(self) -> dict[str, "CompileResult"]:
        """Return each compiled model by its path among the `files`."""

    @abc.abstractmethod
    def with_options(self, change: Callable[[dict[str, str]], dict[str, str]]) -> Self:
        """Return the result with all its provider options changed."""

    def portable(self) -> Self:
        """Return the result with provider options that work on any system."""
        return self.with_options(lambda options: vendor_named(self.provider).portable(options, self.device))

    def failures(self) -> dict[str, "ProblemDocument"]:
        """Return why each model that is carried over as its source has failed."""
        return {}

    def uncompiled(self) -> list[str]:
        """Return the models that are carried over as their sources, since they were excluded or have failed."""
        return []

    def routings(self) -> dict[str, BucketedModel]:
        """Return how inputs find their graphs, for each model that has buckets."""
        return {}

    def for_version(self, version: str | None) -> "Result":
        """Return the result as the answer to a machine."""
        return self.model_copy(update={"version": version})

    def files_to_test(self) -> list[File]:
        """Return the `files` with the self-tests."""
        tests = (each.self_test_at(path) for path, each in self.artifacts().items())
        return list({file.name: file for file in (*self.files, *filter(None, tests))}.values())

    def self_tests(self) -> list[SelfTestFiles]:
        """Return the self-test of each model that has one."""
        return [
            SelfTestFiles([file.name for file in each.files_at(path)], test.name, each.provider_options)
            for path, each in self.artifacts().items()
            if (test := each.self_test_at(path))
        ]


class CompileResult(Result):
    kind: Literal["artifact"] = "artifact"
    miss_reason: str | None = None
    """Why a cached result was compiled again; or else how this one differs from the model's nearest artifact."""
    model: str
    self_test: SelfTest | None = None
    """Null if the source gives nothing that a machine could compare."""
    quantised: list[File] = []
    """If epcache quantised the source: that ONNX model and then its weights, for the CPU or another tool."""
    manifest: str
    report: Report
    disproved: bool = False
    """Only in a job that has ended: these files have since been shown to be wrong."""

    @override
    def artifacts(self) -> dict[str, "CompileResult"]:
        return {self.model: self}

    @override
    def with_options(self, change: Callable[[dict[str, str]], dict[str, str]]) -> Self:
        return self.model_copy(update={"provider_options": change(self.provider_options)})

    @override
    def for_version(self, version: str | None) -> "Resolved":
        return Resolved.model_validate(dict(self) | {"version": version}, context=IN_A_REPLY)

    def files_at(self, path: str) -> list[File]:
        """Return its files under their paths, where the model has the path `path`."""
        return [_beside(path, file) for file in self.files]

    def quantised_beside(self, model: str) -> list[File]:
        """Return the `quantised` files, with the model named after the compiled one, which is called `model`."""
        name = f"{model[: -len('.onnx')].removesuffix('_ctx')}_quantized.onnx"
        return [*(file.model_copy(update={"name": name}) for file in self.quantised[:1]), *self.quantised[1:]]

    def self_test_at(self, path: str) -> File | None:
        """Return its self-test under its path, where the model has the path `path`."""
        return _beside(path, self.self_test) if self.self_test else None


class Resolved(CompileResult):
    """The artifact that fits a machine. It is saved with its self-test, and with a file that says how to open it."""


def _beside(path: str, file: File) -> File:
    name = posixpath.join(posixpath.dirname(path), file.name)
    return File(name=name, size=file.size, sha256=file.sha256, url=file.url)


class BatchResult(OpenModel):
    results: list[CompileResult]
    """In the order of the builds."""


class ProblemDocument(OpenModel):
    """An RFC 9457 problem. Some codes add members, such as `log`, `job` and `missing`."""

    model_config = ConfigDict(extra="allow")

    type: str
    title: str
    status: int
    code: str
    detail: str
    transient: bool = False
    """Whether the same request can succeed later."""


class Job(OpenModel):
    id: str
    url: str
    status: Open[Status]
    phase: str | None
    """What a running job is doing. A queued one has `wait` while another compiles its model, `agent` while it waits
    for one, or `no_worker` while no live worker can run it."""
    title: str | None = None
    """The named model, or the names of the results."""
    order: Annotated[BatchRequest, PlainSerializer(BatchRequest.public, BatchRequest)]
    """Without its calibration data, which is private."""
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    result: CompileResult | None
    """The first of `results`."""
    results: list[CompileResult]
    problem: ProblemDocument | None
    retryable: bool = False
    """It failed or was cancelled, the same builds may succeed, and their files can still be had."""
    no_retry: str | None = None
    """Why it is not `retryable`, where the same builds may succeed."""
    bundles: list[str] = []
    """The keys of the bundles that are made of its results."""


class AcceptedJob(Job):
    cache: Open[Literal["miss", "joined"]]
    """`joined` if an identical request had already started this job."""
    kind: Kind = "artifact"
    """What the request will get."""
    version: str | None = None
    """`NAME:VERSION`, if a machine has asked for a named model."""

    def adopt(self, ended: Job) -> list[CompileResult]:
        """Return the results of the job, once it has `ended`, as they are for this request. Raises its problem."""
        if ended.problem:
            raise Problem.from_document(ended.problem.model_dump())
        for each in ended.results:
            if each.disproved:
                detail = f"The job's result is withdrawn, since {each.report.proof.reason} Ask for it again."
                raise Problem("disproved", detail, key=each.key)
        return [
            each.model_copy(update={"cache": self.cache}) if each.cache == "miss" else each for each in ended.results
        ]


class JobList(OpenModel):
    jobs: list[Job]
    """Newest first."""


class Parts(StrictModel):
    parts: list[Digest] = Field(min_length=1, max_length=MAX_PARTS)
    """Uploads that, one after the other, make up the file."""


class Uploaded(OpenModel):
    sha256: str
    size: int
