"""How options are stored. These types are apart from the requests', so that each release can read another's rows.

A field may be added to a record if an earlier release can ignore it. Any other change needs a migration that raises
`OLDEST_READER`.
"""

from collections.abc import Mapping
from typing import Any, Self, TypeVar

from pydantic import BaseModel, Field, ValidationError

from epcache.domain.results import Miss
from epcache.domain.scheduling import Need
from epcache_base.digests import digest_of
from epcache_client.protocol.builds import BatchRequest, Build, Source
from epcache_client.protocol.spec import DEFAULT_TARGET, DEFAULT_TOOLCHAIN, OpenModel

KNOWN_OPTIONS = [name for name in Build.model_fields if name not in Source.model_fields]
"""What a job's record keeps as options. A reference is one, so that no worker runs the job without comparing."""
_Model = TypeVar("_Model", bound=BaseModel)


def read_known(kind: type[_Model], fields: Mapping[str, Any]) -> tuple[_Model, list[str]]:
    """Return `fields` as a `kind`, without those whose name or value this release does not know, and their names."""
    try:
        return kind.model_validate(fields), []
    except ValidationError as error:
        unknown = sorted({str(each["loc"][0]) for each in error.errors()})
    return kind.model_validate({name: value for name, value in fields.items() if name not in unknown}), unknown


class StoredBuild(OpenModel):
    model: str
    files: dict[str, str] = {}
    samples: dict[str, str] = {}
    calibration: dict[str, str] = Field({}, exclude_if=lambda files: not files)
    options: dict[str, Any] = {}
    """Those that are set."""
    fingerprint: dict[str, str] | None = None
    """What the build was accepted for. Store formats 1 and 2 did not record it."""

    def read(self) -> tuple[Build, list[str]]:
        """Return the build, and the names of the options that it had to leave out."""
        return read_known(Build, self.options | self.model_dump(include=set(Source.model_fields)))


class JobRecord(OpenModel):
    format: int = 1
    builds: list[StoredBuild]
    share_weights: bool = False

    @classmethod
    def of(cls, miss: Miss) -> Self:
        """Return the record of a job for `miss`."""
        builds = [
            StoredBuild(
                **plan.build.values_of(Source),
                options=plan.build.model_dump(include=set(KNOWN_OPTIONS), exclude_defaults=True),
                fingerprint=plan.fingerprint,
            )
            for plan in miss.plans
        ]
        return cls(builds=builds, share_weights=miss.share_weights)

    def request(self) -> BatchRequest:
        """Return the job as far as this release knows its options."""
        return BatchRequest(builds=[each.read()[0] for each in self.builds], share_weights=self.share_weights)

    def need(self, positions: list[int]) -> Need:
        """Return what a worker must have for the builds at `positions`, which are of one target."""
        first = self.builds[positions[0]]
        return Need(
            toolchain=first.options.get("toolchain", DEFAULT_TOOLCHAIN),
            target=first.options.get("target", DEFAULT_TARGET),
            fingerprint=first.fingerprint,
            options=sorted({name for position in positions for name in self.builds[position].options}),
        )


def identity_of(miss: Miss) -> str:
    """Return the key under which identical requests share one job, or one rejection."""
    return digest_of(JobRecord.of(miss).model_dump(mode="json"))
