"""What machines report, and what a server says of its fleet and of an alias's past."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import Field, StringConstraints

from epcache_client.protocol.builds import Digest
from epcache_client.protocol.manifest import Actor
from epcache_client.protocol.models import Machine, Reference
from epcache_client.protocol.spec import Open, OpenModel, StrictModel

MAX_REPORT_BYTES = 32 << 10
_Word = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9._-]{1,128}$")]
Place = Literal["cache", "server", "source", "cpu", "none"]


class MachineReport(OpenModel):
    """How a named model last started on one machine. A server ignores the fields that it does not know."""

    id: Annotated[str, StringConstraints(pattern="^[0-9a-f]{32}$")]
    """The machine's own, which is random."""
    model: Reference
    """As it was asked for."""
    version: Reference | None = None
    """The `NAME:VERSION` that it runs."""
    target: _Word | None = None
    key: Digest | None = None
    origin: Place
    """With `none`, there was nothing to run."""
    problem: _Word | None = None
    """Only the code, since a detail can name a path."""
    failed_version: Reference | None = None
    failed_key: Digest | None = None
    """These two are of an artifact that did not load here, or failed its self-test."""
    self_test: Literal["passed", "emulated", "failed", "none"] = "none"
    """With `emulated`, it has passed, but not on a real device."""
    load_seconds: float | None = Field(default=None, ge=0, le=1e6)
    machine: Machine | None = None
    options: dict[str, Any] = {}
    """Those of its request, with any `target`, by which the server knows what to build for it."""


class MachineKind(OpenModel):
    hardware: str
    platform: str | None = None
    onnxruntime: str | None = None
    plugins: dict[str, str] = {}
    options: dict[str, Any] = {}
    """What these machines ask for."""


class FleetRow(MachineKind):
    """The machines of one kind whose last start was the same."""

    model: str
    """The `NAME:TAG` that they ask for."""
    version: str | None
    target: str | None
    origin: Open[Place]
    problem: str | None
    failed_version: str | None
    machines: int
    self_tests_passed: int
    """On real devices."""
    load_seconds: float | None
    """The mean."""


class Coverage(MachineKind):
    """What one kind of machine would get of a version."""

    version: str
    machines: int
    state: Open[Literal["built", "building", "not_built", "refused"]]
    target: str | None = None
    job: str | None = None
    detail: str | None = None
    """Why it is refused, with any toolchain that is missing."""


class CoverageList(OpenModel):
    kinds: list[Coverage]


class Rollout(OpenModel):
    alias: str
    """As `NAME:ALIAS`."""
    version: str
    previous: str
    percent: int
    max_failures: float
    min_machines: int
    started_at: datetime
    machines: int
    """Those that have tried the version's artifact."""
    failures: int


class FleetStatus(OpenModel):
    machines: int
    rows: list[FleetRow]
    """The largest first, and at most 1,000."""
    gaps: list[Coverage]
    """The kinds of machine that have no artifact of a version that they ask for."""
    rollouts: list[Rollout]


class AliasMove(OpenModel):
    version: str | None
    """Null if the alias was deleted."""
    previous: str | None
    percent: int
    forced: bool
    by: Actor | None
    """Null if the server undid a rollout, for the `reason`."""
    reason: str | None
    moved_at: datetime


class AliasHistory(OpenModel):
    moves: list[AliasMove]
    """The newest first."""


class ModelSettings(StrictModel):
    build_for_fleet: bool = False
    """Build each new version for every kind of machine that was seen, and the aliases' versions for each new kind."""
