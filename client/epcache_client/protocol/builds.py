"""What clients send and get back."""

import abc
import posixpath
from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    StringConstraints,
    model_validator,
)
from typing_extensions import override

from epcache_base.paths import normal_path
from epcache_base.problems import Problem
from epcache_client.protocol.spec import DEFAULT_TARGET, IN_A_REPLY, Open, Options, Precision, StrictModel, Verify
from epcache_client.protocol.verification import SelfTestFiles, Verified

MAX_BUILDS = 256
MAX_PARTS = 10_000
REPEAT_HEADER = "Epcache-Repeat"
"""Marks a request for builds that this client has asked for before, so that they are not counted twice."""


def _relative_paths(files: dict[str, str]) -> dict[str, str]:
    normal = {normal_path(path): digest for path, digest in files.items()}
    if len(normal) < len(files):
        raise ValueError("two paths name the same file")
    return normal


Digest = Annotated[str, StringConstraints(pattern="^[0-9a-fA-F]{64}$", to_lower=True)]
Files = Annotated[dict[str, Digest], AfterValidator(_relative_paths)]
Prover = Literal["provider", "emulator", "openvino"]
Kind = Literal["artifact", "bundle"]
CacheState = Literal["miss", "joined", "hit"]
Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
ACTIVE: tuple[Status, ...] = ("queued", "running")


class OpenModel(BaseModel):
    """Output, to which later releases may add."""

    model_config = ConfigDict(use_attribute_docstrings=True)


class Source(StrictModel):
    """A model's files, by the SHA-256 under which they were uploaded."""

    model: Digest
    files: Files = {}
    """Weight files, by the path that the model has for each."""
    samples: Files = {}
    """Inputs for the proof: `*.npz`, or `FOLDER/input_N.pb`."""

    def digests(self) -> set[str]:
        """Return the SHA-256 of every file."""
        return {self.model, *self.files.values(), *self.samples.values()}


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


class CpuOperator(OpenModel):
    operator: str
    count: int
    reason: str | None


class Phase(OpenModel):
    name: str
    seconds: float
    peak_heap_bytes: int
    """The child's anonymous memory, sampled every 20 ms."""
    heap_mib: list[int] = []
    """Its course: the peaks of up to 24 equal parts of the time."""


class Startup(OpenModel):
    with_artifact_seconds: float | None
    """Opening the result, in its proof."""
    without_artifact_seconds: float
    """Compiling the prepared source, which the provider would do at every start."""


class ProofCase(OpenModel):
    """One set of inputs on which the outputs were compared."""

    description: str
    inputs: dict[str, str]
    """Each input's type, shape and range. Inputs that differ only in a number share an entry, with `*` for it."""


class AgentIdentity(OpenModel):
    id: str
    name: str
    token: str
    """The id of its token."""


class DeviceRun(OpenModel):
    """The device that a proof ran on, which matches the target. An emulated one has no times."""

    name: str
    platform: str
    versions: dict[str, str]
    """Of its runtime and its plugin."""
    load_seconds: float | None = None
    inference_seconds: float | None = None
    """The median of `runs` runs after a warm-up, on the first set of inputs."""
    runs: int = 0


class Proof(OpenModel):
    asked: Open[Verify]
    verified: Open[Verified]
    by: Open[Prover] | None
    """The provider on real hardware, the provider in an emulator, or the `openvino` runtime."""
    reason: str | None = None
    """Why less was proven than was asked."""
    samples: str | None = None
    """A digest of the user's sample inputs; null for generated ones."""
    errors: dict[str, float] = {}
    """The error of each output that was compared."""
    tolerance: float | None = None
    """The request's own, or else the largest of `tolerances`."""
    tolerances: dict[str, float] = {}
    """What each output was allowed by default, on the inputs of its error. Earlier releases did not record it."""
    expected_errors: dict[str, float] = {}
    """What rounding should cost each output there, where that was worked out."""
    notes: list[str] = []
    """How outputs were compared, where that was not as they are."""
    cases: list[ProofCase] = []
    node_kinds: int = 0
    """How many distinct kinds of node were tried alone."""
    left_out: list[str] = []
    """What the proof did not get to, and why."""
    agent: AgentIdentity | None = None
    """The one that ran the result."""
    device: DeviceRun | None = None


class Repair(OpenModel):
    """A node that the vendor got wrong, and what was done about it."""

    node: str
    """Its name; or that of its first output, if it has none."""
    output: str
    """Its first output, which tells it from every other node."""
    operator: str
    error: str
    action: Open[Literal["kept_on_cpu", "rewritten"]]


class Latency(OpenModel):
    """One inference on the machine that proved the result. Both times are medians after a warm-up, on one `case`."""

    artifact_seconds: float
    cpu_provider_seconds: float
    """Of the source, with ONNX Runtime's default settings."""
    runs: int
    """Each of the two was timed at least so often."""
    by: Open[Prover]
    """What ran the artifact: its provider, or the `openvino` runtime. It is never an emulator."""
    cpu_prepacked: bool
    """False if there was no memory for the CPU provider to prepack the weights, which would make it faster."""
    case: ProofCase
    machine: str


class OutputErrors(OpenModel):
    """The errors of one output, measured as in a proof. Each is the worst over all sets of inputs."""

    quantising: float
    """The source against the reference, both on the CPU provider."""
    compiling: float | None
    """The artifact against the source; null if the artifact was not run."""
    total: float | None
    """The artifact against the reference."""


class ReferenceComparison(OpenModel):
    """What quantising cost, beside what compiling cost."""

    reference: str
    """A digest of the reference's files."""
    samples: str | None
    """A digest of the user's sample inputs; null for generated ones."""
    outputs: dict[str, OutputErrors]
    cases: list[str]
    """The sets of inputs that were compared."""
    left_out: list[str]


class Report(OpenModel):
    compute_share: float | None = None
    """The share of the model's arithmetic that is compiled, from 0 to 1. Earlier releases did not record it."""
    partitions: int
    nodes_on_cpu: int
    cpu_operators: list[CpuOperator]
    preparation: dict[str, Any]
    phases: list[Phase]
    startup: Startup
    proof: Proof
    versions: dict[str, str] = {}
    """Those that compiled it, and that any proof ran with. It may also fit a machine with others."""
    repairs: list[Repair] = []
    latency: Latency | None = None
    no_latency: str | None = None
    """Why none was measured, although outputs were to be compared."""
    reference: ReferenceComparison | None = None
    """In the result of a build that names a reference."""
    partition_bytes: int | None = None
    """If the graph was cut to save memory: how many bytes of weights a partition was to hold."""
    cut_to_fit: str | None = None
    """Why it was cut so, if no memory budget asked for that."""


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

    def failures(self) -> dict[str, "ProblemDocument"]:
        """Return why each model that is carried over as its source has failed."""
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
    order: BatchRequest
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    result: CompileResult | None
    """The first of `results`."""
    results: list[CompileResult]
    problem: ProblemDocument | None
    retryable: bool = False
    """It failed or was cancelled, the same builds may succeed, and their files can still be had."""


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


class TargetInfo(OpenModel):
    name: str
    provider: str
    device: str
    fingerprint: dict[str, str]
    routes: list[str]
    precisions: list[Open[Precision]]
    """The first is the default."""
    allowed_options: list[str]
    static_shapes: bool
    shares_weights: bool
    proven_by: Open[Prover] | None
    toolchain: str = "default"
    hardware: str = ""
    """The public names of what it is for."""
    stands_for: dict[str, str] = {}
    """For a template, the known names that fill it in, each with its hardware."""


class TargetList(OpenModel):
    toolchain: str
    toolchains: list[str]
    default_target: str = DEFAULT_TARGET
    """The target, or the alias, of a request that names none."""
    aliases: dict[str, str]
    targets: list[TargetInfo]
    unavailable: dict[str, str]
    """Why each other target cannot be built here."""


class VendorInfo(OpenModel):
    """How an application opens a result of one provider, with no help from epcache."""

    provider: str
    package: str
    """The module that has its plugin."""
    distribution: str
    """What to install for that."""
    needs: str
    """A sentence on the machines where the plugin has a device."""
    kind_key: str | None
    """The key of a device's `ep_metadata` whose value begins with its kind, in capitals. Null if any device will do."""
    library_options: dict[str, str]
    """The provider options that name a library of the machine's own, each with the package's function that finds it."""


class VendorList(OpenModel):
    vendors: list[VendorInfo]


class Parts(StrictModel):
    parts: list[Digest] = Field(min_length=1, max_length=MAX_PARTS)
    """Uploads that, one after the other, make up the file."""


class ArtifactSummary(OpenModel):
    key: str
    title: str | None = None
    """The named model, or the name of the result, that it was compiled for."""
    target: str
    size: int
    created_at: datetime
    used_at: datetime
    pinned: bool
    pipeline: int = 1
    predates_checks: bool = False
    """An earlier pipeline built it, whose proof found less."""
    disproved: bool = False
    """Its files were shown to be wrong, and are no longer served."""
    bundles: list[str] = []
    """The keys of the bundles that it is part of."""
    spec: dict[str, Any] = {}
    """The options of its build that were set, such as `dims`."""
    verified: Open[Verified] | None = None
    """By its strongest proof."""
    on_device: bool = False
    """An agent's matching device has proven it."""
    models: list[str] = []
    """Those of the versions that the listing was asked for that it belongs to."""
    cursor: str | None = None
    """Continues the listing after it, even once it has been used again or deleted."""


class ArtifactList(OpenModel):
    artifacts: list[ArtifactSummary]
    """By default, in the order of their keys."""


class WorkerInfo(OpenModel):
    id: str
    kind: str = "worker"
    """Or `agent`."""
    host: str
    jobs: int
    memory: int
    running: int
    draining: bool
    targets: dict[str, list[str]]
    """By toolchain."""
    platform: str | None = None
    devices: list[str] = []
    token: str | None = None
    """These three are an agent's: its system, the devices that can prove, and the id of its token."""


class WorkerList(OpenModel):
    workers: list[WorkerInfo]


class Uploaded(OpenModel):
    sha256: str
    size: int
