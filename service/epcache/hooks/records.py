"""What a delivery stores in its `event`, `version` and `source` columns."""

from typing import Annotated, Any

from pydantic import StringConstraints

from epcache_client.protocol.builds import CompileResult
from epcache_client.protocol.bundles import BundleResult
from epcache_client.protocol.spec import OpenModel

Text = Annotated[str, StringConstraints(pattern=r"^[^\x00-\x1f\x7f]+$", max_length=512)]


class DeliveryRecord(OpenModel):
    """Other releases read these too: unknown fields are ignored, and a field is never changed or dropped."""

    format: int = 1

    def to_column(self) -> dict[str, Any]:
        """Return the JSON to store, without the defaults."""
        return {"format": self.format} | self.model_dump(mode="json", exclude_defaults=True)


class RegistryEvent(DeliveryRecord):
    """What a registry announced."""

    id: str
    """The same when the event is sent again."""
    may_recur: bool = False
    """Whether a later, different event can have this id again."""
    model: Text
    version: Text | None = None
    tag: Text | None = None
    """An alias, tag or branch. The registry is asked where it points."""
    time: float | None = None
    aliases: list[Text] = []
    folder: str | None = None
    files: dict[str, str] = {}


class RegistryVersion(DeliveryRecord):
    """The version that an event refers to."""

    id: Text
    place: str
    """Where its files are, in the registry's terms. The same place always has the same files."""


class ReportedResult(DeliveryRecord):
    """One result that a registry was told of."""

    event: RegistryEvent
    version: RegistryVersion
    label: str
    """Of its variant."""
    result: BundleResult | CompileResult
    is_withdrawn: bool = False

    @property
    def artifacts(self) -> list[CompileResult]:
        return list(self.result.artifacts().values())


class SourceDigests(OpenModel):
    model: str
    files: dict[str, str] = {}
    samples: dict[str, str] = {}
    calibration: dict[str, str] = {}


class DownloadedSource(DeliveryRecord):
    """The files that were downloaded for a version."""

    origin: str
    """A digest of where they came from, and of the rule's choice among them."""
    rule: str
    """A digest of the rule, which shows whether it was edited while a job ran."""
    files: SourceDigests
    bundles: list[tuple[str, str | None]] = []
    """For a folder, the key of each bundle, and its job unless it was cached."""
