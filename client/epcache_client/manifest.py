"""The record of one artifact. It is stored, so a field may be added but never changed or dropped."""

from datetime import datetime
from typing import Literal

from epcache_client.wire import Open, Precision, Proof, Report, StoredFile

Arithmetic = Literal["f32", "bf16", "f16", "quantised"]


class EmbeddedForm(Open):
    size: int
    sha256: str
    frame: StoredFile
    """The small parts of the embedded model, which lie between the blobs."""
    spans: list[tuple[str, int, int]]
    """The SHA-256 of a file, an offset and a size. One after the other, they are the embedded model."""


class Manifest(Open):
    format: Literal[1] = 1
    key: str
    created_at: datetime
    target: str
    fingerprint: dict[str, str]
    platform: str
    toolchain: str
    route: Literal["native", "provider"]
    provider: str
    device: str
    precision: Precision
    provider_options: dict[str, str]
    compatibility: str | None
    source_arithmetic: Arithmetic
    """The coarsest arithmetic that the source itself asks for."""
    group: list[str]
    """The keys of the other artifacts that share this one's blob."""
    files: list[StoredFile]
    """The separate form, model first."""
    embedded: EmbeddedForm | None
    embed_refusal: tuple[str, str] | None
    """Where there is no embedded form, the code and the reason."""
    report: Report
    """As it was compiled, with its strongest proof."""
    proofs: list[Proof]
    """All that was proven, oldest first."""

    def stored_files(self) -> list[StoredFile]:
        return [*self.files, *([self.embedded.frame] if self.embedded else [])]
