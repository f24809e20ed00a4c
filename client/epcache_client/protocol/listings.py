"""What a server lists: its targets, vendors, artifacts, workers and deliveries."""

from datetime import datetime
from typing import Any, Literal

from epcache_client.protocol.builds import ProblemDocument
from epcache_client.protocol.reports import Prover
from epcache_client.protocol.spec import DEFAULT_TARGET, Open, OpenModel, Precision
from epcache_client.protocol.verification import Verified

DeliveryStatus = Literal["pending", "succeeded", "failed", "ignored"]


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
    """The keys of the bundles that it is part of, which are deleted with it."""
    bundle_titles: list[str] = []
    """In the same order."""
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


class Delivery(OpenModel):
    id: str
    hook: str
    direction: Open[Literal["in", "out"]]
    status: Open[DeliveryStatus]
    subject: str
    """What it is about, in the registry's terms; for a call out, the kind of event."""
    model: str | None
    """`NAME:VERSION` in epcache, once the version is known."""
    job: str | None
    """The job's id. A result that was cached needs none."""
    faults: int
    """How many tries have failed."""
    problem: ProblemDocument | None
    """Why it failed, or why the last try did."""
    reason: str | None
    """Why it was ignored."""
    created_at: datetime
    finished_at: datetime | None


class DeliveryList(OpenModel):
    deliveries: list[Delivery]
    """Newest first."""
