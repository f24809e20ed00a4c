"""The report of a result: what was compiled, what was proven, and what it cost."""

from typing import Any, Literal

from epcache_client.protocol.spec import Open, OpenModel, Scheme, Verify
from epcache_client.protocol.verification import Verified

Prover = Literal["provider", "emulator", "openvino"]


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
    held_out: bool = False
    """Whether inputs that calibration held out took the place of generated ones."""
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


class Agreement(OpenModel):
    """How one value agrees with the float model's, over several inputs. It says nothing of accuracy on a task."""

    error: float
    """The RMS of the inputs' relative errors."""
    cosine: float | None
    top_agreement: float | None
    """The share of places at which the largest along the last axis is the same one; of labels, that are equal."""


class Raised(OpenModel):
    """A node's output or weights, which got more bits than the scheme gives them."""

    node: str
    operator: str
    kind: Open[Literal["activation", "weights"]]
    to: Open[Literal["16", "float"]]
    reason: str


class Quantisation(OpenModel):
    """What epcache's own quantising did, and what it cost."""

    scheme: Open[Scheme]
    max_error: float
    error: float
    """The verdict: that of the worst `judged` value, in the compiled result if that was run."""
    cosine: float | None
    top_agreement: float | None
    """These two are of the same value."""
    judged: list[str]
    """The outputs. For one that follows a choice such as a TopK's, the scores that the choice is made on."""
    calibration_inputs: int
    held_out_inputs: int
    on_cpu: dict[str, Agreement]
    """Of the quantised model on the CPU provider, on all held-out inputs."""
    compiled: dict[str, Agreement]
    """Of the artifact's outputs. It is empty if nothing could run the artifact."""
    compiled_inputs: int
    """How many of the held-out inputs that ran."""
    float_bytes: int
    quantised_bytes: int
    """Of the two models' weights."""
    activation_bits: dict[str, float]
    weight_bits: dict[str, float]
    """The shares of their numbers that have `8` or `16` bits, or are `float`."""
    raised: list[Raised]
    """The most harmful first, and up to 200."""
    raised_count: int
    float_operators: dict[str, int]
    """The nodes that work on data and are not quantised."""
    cpu: list[str]
    """The first outputs of the nodes that stay float because the request keeps them on the CPU."""


class Exchange(OpenModel):
    """The scores for the next token, after a prompt or a decoding step."""

    description: str
    tokens: int
    error: float
    """Against the source's scores, each less their mean."""
    same_token: bool
    """Whether both score the same token highest."""


class Conversation(OpenModel):
    """One chat with a decoder's whole pipeline, in which the source chose each token of the replies."""

    on_cpu: list[Exchange]
    """With the layers on the CPU provider, which proves the split."""
    compiled: list[Exchange]
    """The same from its start, with the compiled graphs."""
    stopped: str | None
    """Why those did not hold all of it."""
    tolerance: float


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
    quantisation: Quantisation | None = None
    conversation: Conversation | None = None
    """Of a chat model's prompt graph and step graph."""
    partition_bytes: int | None = None
    """If the graph was cut to save memory: how many bytes of weights a partition was to hold."""
    cut_to_fit: str | None = None
    """Why it was cut so, if no memory budget asked for that."""
