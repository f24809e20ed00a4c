"""Named models, and what a machine sends to get the artifact that fits it."""

from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, HttpUrl, PlainSerializer, StringConstraints, model_validator

from epcache_base.problems import Problem
from epcache_client.protocol.builds import File, Files, Source
from epcache_client.protocol.bundles import FolderSource
from epcache_client.protocol.names import NAME, TAG
from epcache_client.protocol.spec import (
    BuildSpec,
    BundleOptions,
    MachineBundleOptions,
    OpenModel,
    ProofOptions,
    StrictModel,
)

Tag = Annotated[str, StringConstraints(pattern=f"^{TAG}$")]
Reference = Annotated[str, StringConstraints(pattern=f"^{NAME}(:{TAG})?$", max_length=400)]


def _web_address(text: str | None) -> str | None:
    try:
        return text and str(HttpUrl(text))
    except ValueError:
        raise ValueError("give an address that begins with https:// or http://") from None


class Defaults(BuildSpec, ProofOptions):
    """How a version is built for a machine that does not say."""

    unsupported_options = {
        "target": "a version is for every target, and each machine gets its own",
        "decoder_graph": "push the whole folder",
    }


class Credits(StrictModel):
    """Whose a version is, for catalogues and packages."""

    publisher: Annotated[str | None, Field(min_length=1, max_length=256)] = None
    license: Annotated[str | None, Field(min_length=1, max_length=256)] = None
    """Its name, such as `Apache-2.0`."""
    license_uri: Annotated[str | None, Field(min_length=1), AfterValidator(_web_address)] = None
    """Where its text is."""


class Release(Credits):
    """Who gets a version."""

    aliases: list[Tag] = Field(default=[], max_length=64)
    """These move to the version."""
    device_source: bool = False
    """Whether a `device` token may download its source, to fall back on."""


class Publication(Defaults, Source, Release):
    pass


class BundlePublication(Defaults, FolderSource, Release):
    pass


class AliasTarget(StrictModel):
    version: Tag
    percent: int = Field(default=100, ge=0, le=100)
    """The share of machines that get it. Below 100, the others keep the alias's version."""
    force: bool = False
    """Move the alias even if the version is not built for its machines."""
    max_failures: float = Field(default=0.2, ge=0, le=1)
    min_machines: int = Field(default=5, ge=1)
    """A rollout is undone once so many machines have tried the version, and it has failed on more than that share."""


class ModelVersion(OpenModel):
    name: str
    version: str
    aliases: list[str]
    """`latest` is the newest version, unless it was pointed elsewhere."""
    rollouts: dict[str, int] = {}
    """The percentage of each alias's machines that are being moved to it."""
    device_source: bool = False
    publisher: str | None = None
    license: str | None = None
    license_uri: str | None = None
    source: Annotated[Source, PlainSerializer(Source.public, Source)]
    """Without its calibration data, which is private."""
    calibration_files: int = 0
    """How many files of calibration data it holds."""
    files: list[File]
    """The source, for a machine that no artifact fits: the model, and its weight files under their paths.

    It is empty for a `device` token, unless the version has `device_source`.
    """
    defaults: Defaults
    bundle: BundleOptions | None = None
    """For a folder of models, its own defaults. `files` and `source.files` are then the whole folder."""
    created_at: datetime

    @property
    def reference(self) -> str:
        """`NAME:VERSION`."""
        return f"{self.name}:{self.version}"

    def require_files(self) -> list[File]:
        """Return its `files`. Raises `forbidden` if they were kept from this token."""
        if not self.files:
            detail = f"{self.reference} gives devices no source to fall back on."
            raise Problem("forbidden", f"{detail} To allow that, repeat its push with --device-source added.")
        return self.files


class ModelList(OpenModel):
    models: list[ModelVersion]
    """By name, and then by version as text."""


class Device(StrictModel):
    provider: str
    device: Literal["cpu", "gpu", "npu"]
    isa: str | None = None
    """OpenVINO's instruction set, as `avx2` or as OpenVINO reports it; or a Hexagon generation, as `v73`."""
    soc_model: Annotated[str | None, Field(coerce_numbers_to_str=True)] = None
    """Qualcomm's number for the SoC, its part number, or its name."""
    vendor_id: str | None = None
    device_id: str | None = None
    """These two are hexadecimal."""
    library: str | None = None
    """The SHA-256 of the plugin's library."""
    details: dict[str, str] = {}
    """The device's `ep_metadata`, which names its driver."""


class Machine(StrictModel):
    onnxruntime: str = ""
    """It only chooses among toolchains that all fit."""
    platform: str = "linux-x86_64"
    providers: dict[str, str]
    """The version of each plugin's package, by the provider's name."""
    devices: list[Device] = Field(default=[], max_length=32)


class ResolveRequest(MachineBundleOptions):
    """A request for the best artifact of a model, or bundle of a folder, that a machine can load."""

    model: Reference | None = None
    """`NAME`, `NAME:VERSION`, `NAME:ALIAS`, or the model's SHA-256."""
    files: Files = {}
    """With a digest, the weight files."""
    folder: Files = {}
    """In place of `model`, the files of a folder by path."""
    calibration: Files = {}
    """With a digest or a folder, the real inputs for `quantize`."""
    machine: Machine | None = None
    refused: list[str] = Field(default=[], max_length=64)
    """Targets whose artifact the provider's own check turned down."""

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if bool(self.model) == bool(self.folder) or (self.folder and self.files):
            raise ValueError("give a model, or else a folder with all its files")
        if not (self.machine or self.target) or (self.machine and self.toolchain):
            raise ValueError("give a machine, or a target; a toolchain only without a machine")
        return self
