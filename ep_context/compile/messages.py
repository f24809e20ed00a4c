"""What goes into and comes out of each step, as JSON, and the files that they share.

This module is light on purpose: the serving process imports it.
"""

from typing import Any, Literal, NotRequired, TypedDict

from epcache_base.differences import INCOMPARABLE, Difference

Route = Literal["native", "provider"]
Precision = Literal["f32", "bf16", "f16"]
Prover = Literal["provider", "emulator", "openvino"]
Blame = Literal["some_node", "the_target", "the_source"]
FailureCode = Literal["output_mismatch", "load_failed", "compiler_crashed"]
Cause = Literal["crash", "timeout", "memory", "no_time"]
"""`timeout` is work that passed its own limit; `no_time` is work that did not fit before the step's deadline."""

# Inside the folder of one model. The source's own files lie beside these under neutral names.
SOURCE_MODEL = "source.onnx"
PREPARED_MODEL = "prepared.onnx"
ARTIFACT_FOLDER = "artifact"
ARTIFACT_MODEL = "model.onnx"
KNOWN_FAULTS = "known-faults.json"
REFERENCE_FOLDER = "reference"
EMBEDDED_FRAME = "embedded.frame"
SELF_TEST_FILE = "self-test.zip"
QUANTISED_MODEL = "quantised.onnx"
WHOLE_DECODER = "decoder.onnx"
EMBEDDINGS_MODEL = "embeddings.onnx"
HEAD_MODEL = "head.onnx"

DEFAULT_WINDOW, DEFAULT_CONTEXT = 64, 4096
"""In tokens, for a chat model."""


class ChatNames:
    """The values that pass between the stages of a chat model's pipeline."""

    EMBEDDED, FINAL = "embedded_states", "final_states"
    POSITIONS = "positions"
    BEFORE, AFTER = "tokens_before", "tokens_after"
    """How many real tokens the cache holds."""
    LAST_POSITION = "last_position"
    """In the cache, of the window's end."""
    LAST_TOKEN = "last_token"
    """In the window, of its last real token."""
    PAST_LENGTH, TOTAL_LENGTH = "past_seq_len", "total_seq_len"
    """These two come from onnxruntime-genai."""


class Plugin(TypedDict):
    """How to register a plugin execution provider and pick its device."""

    library: str
    registration: str
    device_type: str
    device_metadata: dict[str, str]
    windows_folder: NotRequired[str]
    """The toolchain whose Windows build of the plugin compiles. `library` is then a path on Windows."""


class Target(TypedDict):
    name: str
    provider: str
    device: str
    fingerprint: dict[str, str]
    """All that decides who can load the result. It is part of the key."""
    routes: list[Route]
    """In the order in which they are tried."""
    plugin: Plugin | None
    options: dict[str, str]
    allowed_options: dict[str, str]
    """The provider options that a request may set, each with a pattern for its value."""
    environment: dict[str, str]
    precisions: list[Precision]
    """The first is the default."""
    static_shapes: bool
    shares_weights: bool
    embeds_partitions: bool
    """Whether several partitions are known to load from one embedded blob."""
    prover: Prover | None
    """What can load the result on the machine that compiles it."""
    hardware: NotRequired[str]
    """The public names of what it is for."""


class DeclaredTarget(TypedDict):
    """A plugin execution provider from the configuration file."""

    provider: str
    library: str | None
    package: str | None
    device: str | None
    options: dict[str, str]
    allowed_options: list[str]
    precision: Precision
    static_shapes: bool
    runs_on: Literal["hardware", "emulator", "nothing"]


class ProbeRequest(TypedDict):
    declared: tuple[str, DeclaredTarget] | None
    """One target and its name; None for the built-in ones. Each foreign library gets a process of its own."""
    default: "Probed | None"
    """What the default toolchain found, if this is another one. An old library may not tell all about the machine."""
    windows_folder: NotRequired[str]
    """In place of this interpreter's targets, those of a toolchain for Windows."""


class Probed(TypedDict):
    targets: list[Target]
    unavailable: dict[str, str]
    aliases: dict[str, str]


class ModelFiles(TypedDict):
    model: str
    files: dict[str, str]


class Preparation(TypedDict):
    """All that the prepare step gets of a build."""

    model: str
    """The file in the request's folder that holds the model."""
    files: dict[str, str]
    """For each path that the model may name, the file in that folder that holds it."""
    samples: dict[str, str]
    options: dict[str, Any]
    """The fields of the build specification that passes can read."""
    reference: NotRequired[ModelFiles]
    """The float model to compare with. Its files are in `REFERENCE_FOLDER`."""


class PrepareRequest(Preparation):
    folder: str
    static_shapes: bool
    max_graph_bytes: int
    max_tensor_bytes: int


class QuantiseRequest(PrepareRequest):
    """Its `options` fix no shape, so that one result serves every target and every size."""

    calibration: dict[str, str]
    max_error: float
    aim: float
    """What the search settles for. It leaves room for the vendor's arithmetic, and for other inputs."""


class Agreement(TypedDict):
    error: float
    cosine: float | None
    top_agreement: float | None


class Raised(TypedDict):
    node: str
    operator: str
    kind: Literal["activation", "weights"]
    to: str
    reason: str


class Quantised(TypedDict):
    """As in the report, which describes the fields."""

    cpu: list[str]
    judged: list[str]
    calibration_inputs: int
    held_out_inputs: int
    on_cpu: dict[str, Agreement]
    float_bytes: int
    activation_bits: dict[str, float]
    weight_bits: dict[str, float]
    raised: list[Raised]
    raised_count: int
    float_operators: dict[str, int]


class QuantiseResult(Quantised):
    weights_file: str | None
    """Its name, beside `QUANTISED_MODEL`."""


class QuantisedFiles(Quantised):
    files: list["ArtifactFile"]
    """The model first."""


class AdoptRequest(PrepareRequest):
    """For the step that prepares a quantised model in its source's place."""

    calibration: dict[str, str]
    quantised: ModelFiles
    cpu: list[str]
    """What the request's `cpu` means in that model."""


class Sizes(TypedDict):
    constant_bytes: int
    """Of the weights, with those that the model fills in for itself."""
    largest_value_bytes: int
    """Of an input or a node's output, as far as its shape is fixed."""


class Weight(TypedDict):
    name: str
    size: int


Change = int | float | str | list[str] | dict[str, Any]


class Prepared(TypedDict):
    sizes: Sizes
    largest_weight: Weight
    suits_every_target: bool
    """Whether the request's own sizes fix every input, so that `static_shapes` makes no difference."""
    digest: str
    files_read: list[str]
    changes: dict[str, Change]
    arithmetic: Literal["f32", "bf16", "f16", "quantised"]
    """The coarsest arithmetic that the source itself asks for."""
    cpu: list[str]
    """The ids of the prepared nodes that the request's `cpu` means."""


class Identity(TypedDict):
    """Digests of the parts of a source, before any shape is fixed."""

    graph_digest: str
    weights_digest: str
    metadata_digest: str


class Identified(Prepared):
    identity: Identity
    quantised: NotRequired[QuantisedFiles]
    """Once a quantised model has taken the source's place."""


class Recipe(TypedDict):
    target: Target
    precision: Precision
    options: dict[str, str]


class Repair(TypedDict):
    node: str
    output: str
    """The node's id."""
    operator: str
    error: str
    action: Literal["kept_on_cpu", "rewritten"]


class ModelPlan(TypedDict):
    """A prepared model, and which of its nodes the backend does not get as they are."""

    folder: str
    key: str
    cpu: list[str]
    repairs: list[Repair]


class Cuts(TypedDict):
    partition_bytes: int | None
    """How many bytes of weights one partition should hold."""
    weight_room: int | None
    """How many it can hold at the very most. A node with more is refused without a try."""


NO_CUTS: Cuts = {"partition_bytes": None, "weight_room": None}


class CompileRequest(TypedDict):
    recipe: Recipe
    route: Route
    models: list[ModelPlan]
    """Several models share one blob."""
    cuts: Cuts


class ArtifactFile(TypedDict):
    name: str
    size: int
    sha256: str


class Embedded(TypedDict):
    size: int
    frame: ArtifactFile
    spans: list[tuple[str, int, int]]
    """The SHA-256 of a file, an offset and a size; one after the other they are the embedded model."""


class CpuOperator(TypedDict):
    operator: str
    count: int
    reason: str | None


class FlowPart(TypedDict):
    kind: Literal["partition", "cpu"]
    operators: dict[str, int]
    nodes: list[str]
    reads: list[int]
    inputs: list[str]
    outputs: list[str]
    repaired: list[str]


class Flow(TypedDict):
    """As in the manifest, which describes the fields."""

    inputs: list[str]
    parts: list[FlowPart]
    parts_left_out: int
    outputs: list[str]


class Built(TypedDict):
    flow: Flow
    files: list[ArtifactFile]
    embedded: Embedded | None
    embed_refusal: tuple[str, str] | None
    compatibility: str | None
    provider_options: dict[str, str]
    partitions: int
    is_cut_by_size: bool
    """Whether some partition ended because it was full."""
    cpu_operators: list[CpuOperator]
    compute_share: NotRequired[float]
    compile_seconds: float


class CheckRequest(TypedDict):
    """For the steps that look for faults: screen, prove and search. Each keeps a journal in the model's folder."""

    recipe: Recipe
    route: Route
    model: ModelPlan
    cuts: Cuts
    prover: Prover | None
    host: NotRequired[str]
    """Where that prover is, if not on this machine."""
    one_at_a_time: NotRequired[bool]
    """Whether each partition is freed before the next is loaded."""
    samples: list[dict[str, str]]
    """Sets of sample files, each as in `PrepareRequest`."""
    generate: bool
    """Whether outputs are compared on generated inputs too."""
    prepared_cases: NotRequired[int]
    """How many of the inputs that preparation has left take the place of those."""
    tolerance: float
    """The request's own, or 0. An output is at fault only if it is further off than this and than its default."""
    error_budget: NotRequired[float]
    """Of a model that was quantised here. No node is at fault below it, since the verdict judges the whole."""
    arithmetic: Literal["f32", "bf16", "f16", "quantised"]
    """As in `Prepared`."""
    round: int
    """Tells this step's work in the journal from that of earlier ones."""
    deadline: float
    """By the clock of `time.monotonic`."""
    source_seconds: float
    """How long the source may take on one set of inputs."""


class Misfit(TypedDict):
    """How sample inputs are out of scale for the target's number format."""

    description: str
    is_representable: bool
    """Whether the format holds the samples themselves."""


class Verdict(TypedDict):
    """How a vendor does on one kind of node."""

    error: str | None
    rewritten: bool
    """Whether it gets the node's rewrite right, though not the node."""


class ScreenRequest(CheckRequest):
    sound_kinds: str
    """A file with the kinds of node that were found to be right before, one on each line."""


class Screened(TypedDict):
    repairs: list[Repair]
    kinds: int
    """How many kinds of node have a verdict."""
    left_out: list[str]
    sound_kinds: list[str]
    """The new ones."""


class Finding(Difference):
    tolerance: float
    """The default one."""
    expected: float | None
    """What rounding should cost, where that was worked out."""


class Failure(TypedDict):
    code: FailureCode
    description: str
    case: str | None
    """The name of the inputs that show it; None if none are needed."""
    samples: int | None
    """Which set of samples those are from."""
    output: str | None
    error: float
    tolerances: NotRequired[dict[str, float]]
    """Of each value that was compared."""
    is_inner: NotRequired[bool]
    """Whether it was found with the choices held equal, and the values before them compared."""
    explained: NotRequired["Searched"]
    """What a search would find, if the proof knows that already."""


def failure_of(code: FailureCode, description: str) -> Failure:
    """Return a failure that needs no inputs to show, and names no output."""
    return Failure(code=code, description=description, case=None, samples=None, output=None, error=INCOMPARABLE)


class ProofCase(TypedDict):
    description: str
    inputs: dict[str, str]


class ProveRequest(CheckRequest):
    keep_outputs: bool
    """Whether a reference step follows."""
    timing_seconds: float | None
    """How long timing the artifact may take; None if it is not to be timed."""


class Timing(TypedDict):
    seconds: float
    """The median."""
    runs: int


class ArtifactTiming(Timing):
    case: ProofCase
    machine: str


class Proved(TypedDict):
    round: int
    failure: Failure | None
    load_seconds: float
    differences: dict[str, Finding]
    """For each output that was compared, the worst over all sets of inputs."""
    notes: list[str]
    """How outputs were compared, where that was not as they are."""
    reason: str | None
    """Why some or all outputs were not compared."""
    cases: list[ProofCase]
    left_out: list[str]
    finished: list[str]
    """The names of the cases that the artifact ran."""
    timing: ArtifactTiming | str | None
    """Or why there is none, though it was asked for."""


class SelfTestRequest(CheckRequest):
    finished: list[str]
    """The cases that the proof ran, in the same `round`."""
    runs_artifact: bool
    """Whether outputs were compared here. The test then has only what the artifact passes here."""
    artifact_bytes: int


class LatencyRequest(TypedDict):
    folder: str
    round: int
    opening_seconds: float
    seconds: float
    """How long opening the source may take, and how long its runs may."""


class CpuTiming(Timing):
    prepacked: bool


class ReferenceRequest(CheckRequest):
    finished: list[str]
    """The cases for which the proof kept the artifact's outputs."""


class OutputCost(TypedDict):
    quantising: float
    compiling: float | None
    total: float | None


class QuantisingCost(TypedDict):
    outputs: dict[str, OutputCost]
    cases: list[str]
    left_out: list[str]


class VerdictRequest(CheckRequest):
    seconds: float
    """After this time, no more inputs are begun."""


class Compared(TypedDict):
    inputs: int
    outputs: dict[str, Agreement]


class Stage(TypedDict):
    inputs: list[str]
    outputs: list[str]


class ChatPipeline(TypedDict):
    window: int
    context_length: int
    embeddings: Stage
    layers: Stage
    """Of the prompt graph, and of the step graph."""
    head: Stage
    caches: dict[str, str]
    """For each input that is part of the cache, the output that follows from it."""
    files: list[str]
    """Of the embeddings and the head, in the prompt graph's folder."""


class ConverseRequest(TypedDict):
    recipe: Recipe
    pipeline: ChatPipeline
    prompt: CheckRequest
    step: CheckRequest
    seconds: float
    """For the compiled graphs."""


class Exchange(TypedDict):
    description: str
    tokens: int
    error: float
    same_token: bool


class Conversed(TypedDict):
    """As in the report, which describes the fields."""

    on_cpu: list[Exchange]
    compiled: list[Exchange]
    stopped: str | None


class SearchRequest(CheckRequest):
    failure: Failure
    compile_seconds: float
    """How long the whole model took."""


class Searched(TypedDict):
    repairs: list[Repair]
    """For the first node at fault, and others that are wrong in the same way."""
    reason: str | None
    """Why no node was found."""
    blames: NotRequired[Blame]
    """With a `reason`: where the fault lies all the same, which decides what can help."""
