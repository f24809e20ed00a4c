"""How options are stored. These types are apart from the requests', so that each release can read another's rows.

A field may be added to a record if an earlier release can ignore it. Any other change raises its `format`. The release
of store format 2 knows no records: it reads `jobs.request` and `model_versions.defaults`, which hold only its options.
"""

from collections.abc import Mapping
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ValidationError

from epcache.domain.results import Miss
from epcache.domain.scheduling import Need
from epcache_client.protocol.builds import BatchRequest, Build, OpenModel, Source
from epcache_client.protocol.models import Defaults
from epcache_client.protocol.spec import DEFAULT_TARGET, DEFAULT_TOOLCHAIN, Options

KNOWN_OPTIONS = [name for name in Build.model_fields if name not in Source.model_fields]
"""What a job's record keeps as options. A reference is one, so that no worker runs the job without comparing."""
_FORMAT = 1
_NO_SUCH_TOOLCHAIN = "of-a-later-epcache"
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
    options: dict[str, Any] = {}
    """Those that are set."""
    fingerprint: dict[str, str] | None = None
    """What the build was accepted for."""

    def read(self) -> tuple[Build, list[str]]:
        """Return the build, and the names of the options that it had to leave out."""
        return read_known(Build, self.options | self.model_dump(include=set(Source.model_fields)))


class JobRecord(OpenModel):
    format: int = _FORMAT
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

    @classmethod
    def load(cls, record: Mapping[str, Any] | None, request: Mapping[str, Any]) -> Self:
        """Return the record in a job's two columns. What only a later release can read becomes an unknown option."""
        if record and record["format"] == _FORMAT:
            return cls.model_validate(record)
        unknown = {name: value for name, value in request.items() if name not in ("builds", "share_weights")}
        if record:
            unknown[f"record format {record['format']}"] = True
        builds = []
        for fields in request["builds"]:
            source = {name: fields[name] for name in Source.model_fields if name in fields}
            options = {name: value for name, value in fields.items() if name not in source}
            builds.append(StoredBuild(**source, options=options | unknown))
        return cls(builds=builds, share_weights=request.get("share_weights", False))

    def request(self) -> BatchRequest:
        """Return the job as far as this release knows its options."""
        return BatchRequest(builds=[each.read()[0] for each in self.builds], share_weights=self.share_weights)

    def format_2_request(self) -> dict[str, Any]:
        """Return the job for the release of store format 2, which must refuse a build that it would get wrong."""
        request = self.request().model_dump(mode="json")
        for build in request["builds"]:
            for later in build.keys() - Source.model_fields.keys() - Options.released_options:
                del build[later]
                build["toolchain"] = _NO_SUCH_TOOLCHAIN
        return request

    def need(self, positions: list[int]) -> Need:
        """Return what a worker must have for the builds at `positions`, which are of one target."""
        first = self.builds[positions[0]]
        return Need(
            toolchain=first.options.get("toolchain", DEFAULT_TOOLCHAIN),
            target=first.options.get("target", DEFAULT_TARGET),
            fingerprint=first.fingerprint,
            options=sorted({name for position in positions for name in self.builds[position].options}),
        )


def store_defaults(defaults: Defaults) -> dict[str, Any]:
    """Return the columns for a version's defaults. Each option is in one, so either release can change its own."""
    fields = Defaults(**defaults.values_of(Defaults)).model_dump(mode="json")
    released = {name: fields.pop(name) for name in sorted(Defaults.released_options)}
    return {"defaults": released, "record": {"format": _FORMAT, "options": fields}}


def load_defaults(released: Mapping[str, Any], record: Mapping[str, Any] | None) -> tuple[Defaults, list[str]]:
    """Return the defaults in a version's two columns, and the names of the options that they had to leave out."""
    if record and record["format"] != _FORMAT:
        return read_known(Defaults, {**released, f"record format {record['format']}": True})
    return read_known(Defaults, {**released, **(record["options"] if record else {})})
