"""The record of one artifact. It is stored, so a field may be added but never changed or dropped."""

from datetime import datetime
from typing import Any, Literal

from epcache_client.protocol.builds import StoredFile
from epcache_client.protocol.reports import AgentIdentity, Proof, ReferenceComparison, Report
from epcache_client.protocol.spec import Open, OpenModel, Precision

Arithmetic = Literal["f32", "bf16", "f16", "quantised"]


class EmbeddedForm(OpenModel):
    size: int
    sha256: str
    frame: StoredFile
    """The small parts of the embedded model, which lie between the blobs."""
    spans: list[tuple[str, int, int]]
    """The SHA-256 of a file, an offset and a size. One after the other, they are the embedded model."""


class Actor(OpenModel):
    """Who did something."""

    kind: str
    """`token`, `address` on a server without tokens, `hook`, or the `user` of a command that needs no server."""
    name: str
    token: str | None = None
    """The token's id."""

    def __str__(self) -> str:
        return f"the {self.kind} {self.name!r}" + (f" ({self.token})" if self.token else "")


class Disproof(OpenModel):
    """A proof that failed."""

    at: datetime
    detail: str
    samples: str | None
    """A digest of the sample inputs; null for generated ones."""
    files: list[str]
    """The SHA-256 of each file that was shown to be wrong."""
    agent: AgentIdentity | None = None
    """The one whose device showed it."""
    withdrawn_token: str | None = None
    """If no proof failed, but the files are no longer trusted: the id of the token of the agent that built them."""
    by: Actor | None = None
    """Whose request it was. Earlier releases did not record it."""


class Reinstatement(OpenModel):
    """An administrator's undoing of disproofs."""

    at: datetime
    by: Actor | None
    disproofs: list[Disproof]


class Origin(OpenModel):
    """What an artifact was built from. Later requests that lead to it may have said the same in other ways."""

    spec: dict[str, Any]
    """The options of `BuildSpec` that were set."""
    source_digest: str
    """Over the files of the model, as they were sent."""
    graph_digest: str
    """Over the source's nodes, inputs and outputs, and the types and shapes of its weights."""
    weights_digest: str
    metadata_digest: str
    calibration_digest: str | None = None


class FlowPart(OpenModel):
    """A partition, or connected nodes that stay on the CPU."""

    kind: Open[Literal["partition", "cpu"]]
    operators: dict[str, int]
    nodes: list[str] = []
    """On the CPU, the names of the first few."""
    reads: list[int]
    """The positions of the earlier parts whose values it reads."""
    inputs: list[str]
    outputs: list[str]
    """These two are the first few of the model's that it reads and makes."""
    repaired: list[str]
    """The `output` of each repair in it."""


class Flow(OpenModel):
    inputs: list[str]
    parts: list[FlowPart]
    """In an order in which they can run."""
    parts_left_out: int
    outputs: list[str]


class Manifest(OpenModel):
    format: Literal[1] = 1
    pipeline: int = 1
    """The version of the pipeline that built it."""
    predates_checks: bool = False
    """An earlier pipeline built it, whose proof found less. The server sets this as it answers."""
    self_tests_passed: int = 0
    self_tests_failed: int = 0
    """On so many real devices, by their own reports, which prove nothing. The server sets these as it answers."""
    key: str
    created_at: datetime
    target: str
    fingerprint: dict[str, str]
    platform: str
    toolchain: str
    route: Open[Literal["native", "provider"]]
    provider: str
    device: str
    precision: Open[Precision]
    provider_options: dict[str, str]
    compatibility: str | None
    built_by: AgentIdentity | None = None
    """The agent that compiled its blobs; null for a worker."""
    origin: Origin | None = None
    """Earlier releases did not record it."""
    source_arithmetic: Open[Arithmetic]
    """The coarsest arithmetic that the source itself asks for."""
    group: list[str]
    """The keys of the other artifacts that share this one's blob."""
    files: list[StoredFile]
    """The separate form, model first."""
    embedded: EmbeddedForm | None
    embed_refusal: tuple[str, str] | None
    """Where there is no embedded form, the code and the reason."""
    self_test: StoredFile | None = None
    """Null if nothing can be compared. Earlier releases made none."""
    quantised: list[StoredFile] = []
    """If epcache quantised the source: that model, and then its weights."""
    companions: list[StoredFile] = []
    """Of a chat model's prompt graph: the stages that stay on the CPU, and their weights."""
    report: Report
    """As it was compiled, with its strongest proof."""
    flow: Flow | None = None
    """The graph's data flow. Earlier releases did not record it."""
    proofs: list[Proof]
    """All that was proven, oldest first."""
    references: list[ReferenceComparison] = []
    """The latest comparisons with float models, oldest first."""
    disproofs: list[Disproof] = []
    """The proofs that failed under this key, oldest first. Unless it is `disproved`, these files are the repair."""
    disproved: bool = False
    """These files were shown to be wrong, and are no longer served."""
    reinstatements: list[Reinstatement] = []
    """Those under this key, oldest first."""

    def spec(self) -> dict[str, Any]:
        """Return the options of the build that were set. Where a release did not record them, the fixed shapes."""
        return self.origin.spec if self.origin else {"shapes": self.report.preparation.get("shapes_fixed", {})}

    def stored_files(self) -> list[StoredFile]:
        """Return every file that the store keeps for the artifact."""
        frame = self.embedded.frame if self.embedded else None
        return [*self.files, *self.quantised, *self.companions, *filter(None, [frame, self.self_test])]


class DisproofHistory(OpenModel):
    key: str
    disproofs: list[Disproof]
    """Those that still count, oldest first."""
    reinstatements: list[Reinstatement]
    """Oldest first."""
