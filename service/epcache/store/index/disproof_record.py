"""How the findings under one key are stored, with the key's builds and the sources that have led to it."""

import contextlib
import logging
from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple, Self

from pydantic import ValidationError
from sqlalchemy import Connection, delete, insert, select

from epcache.domain.errors import Outage
from epcache.domain.proofs import fault_of
from epcache.store.index.database import Database
from epcache.store.index.schema import disproofs, key_sources, published_builds
from epcache_base.digests import digest_of
from epcache_base.problems import Problem
from epcache_client.protocol.manifest import Disproof, Manifest, Reinstatement
from epcache_client.protocol.reports import Proof, Repair
from epcache_client.protocol.spec import OpenModel

Samples = dict[str, str]
"""One set of sample inputs: digests by path, as in `Build.samples`."""

logger = logging.getLogger("epcache")
_FOR_EACH_PROVIDER = 3
_DIGESTS_IN_A_QUERY = 500


class Withdrawal(OpenModel):
    """A disproof of files that had been published, so that somebody may hold a copy."""

    disproof: Disproof
    embedded: str | None
    """The SHA-256 of their embedded form."""
    proofs: list[Proof] = []
    """Those that the stored artifact had, for its reinstatement."""


class NodeFault(OpenModel):
    """A node that the vendor gets wrong, whatever becomes of the build that found it."""

    detail: str
    token: str | None = None
    """The id of the token of the agent that showed it."""


class DisproofRecord(OpenModel):
    """It is stored, so a field may be added but never changed or dropped."""

    format: Literal[1] = 1
    disproofs: list[Disproof] = []
    repairs: list[Repair] = []
    samples: list[Samples] = []
    withdrawals: list[Withdrawal] = []
    awaits_device: str | None = None
    """As in `Findings`: the id of the token of the agent that showed the fault."""
    node_faults: list[NodeFault] = []
    reinstatements: list[Reinstatement] = []

    def withdrawal_of(self, digests: Collection[str]) -> Withdrawal | None:
        """Return what withdrew the files with these digests, in either form, if anything did."""
        found = (each for each in self.withdrawals if covers(each.disproof, digests) or each.embedded in digests)
        return next(found, None)

    def faults(self) -> list[str]:
        """Return a sentence for each thing that is known against the vendor. Distrust of an agent is not."""
        shown = [each.detail for each in self.disproofs if not each.withdrawn_token]
        return [*shown[:1], *(each.detail for each in self.node_faults), *map(fault_of, self.repairs), *shown[1:]]


def parse_record(stored: str | None) -> DisproofRecord:
    """Return a stored record; an empty one if there is none, or if it is unreadable."""
    try:
        return DisproofRecord.model_validate_json(stored or "{}")
    except ValidationError:
        logger.warning("The disproofs of a key are unreadable. Run epcache fsck.")
        return DisproofRecord()


def covers(disproof: Disproof, digests: Collection[str]) -> bool:
    """Return whether the disproof names all these files. A repair may keep a blob and change only its model."""
    return bool(digests) and set(disproof.files).issuperset(digests)


class PublishedBuild(NamedTuple):
    """A build that a key has had. Its row outlives the files, as their copies do."""

    files: list[str]
    """The SHA-256 of each file of the separate form."""
    embedded: str | None
    repairs: list[Repair]
    published_at: float

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        """Return the build that a manifest describes."""
        files = [file.sha256 for file in manifest.files]
        embedded = manifest.embedded.sha256 if manifest.embedded else None
        return cls(files, embedded, manifest.report.repairs, manifest.created_at.timestamp())

    def has(self, digests: Collection[str]) -> bool:
        """Return whether a copy with these digests, in either form, is of this build."""
        return bool(digests) and (set(self.files).issuperset(digests) or self.embedded in digests)

    def has_no_more_than(self, repairs: Iterable[Repair]) -> bool:
        """Return whether it lacks every repair but these, and so has any fault that they leave."""
        return _kinds(self.repairs) <= _kinds(repairs)


def add_build(connection: Connection, namespace: str, key: str, build: PublishedBuild) -> None:
    """Record a build that is being published."""
    row = {"namespace": namespace, "key": key, "model": build.files[0]}
    connection.execute(delete(published_builds).filter_by(**row))
    repairs = [repair.model_dump() for repair in build.repairs]
    connection.execute(insert(published_builds), row | build._asdict() | {"repairs": repairs})


def builds_under(connection: Connection, namespace: str, key: str, stored: Manifest | None) -> list[PublishedBuild]:
    """Return a key's builds, oldest first. `stored` is among them, even if an earlier release has published it."""
    query = select(published_builds).filter_by(namespace=namespace, key=key).order_by(published_builds.c.published_at)
    builds = [
        PublishedBuild(row.files, row.embedded, [Repair(**each) for each in row.repairs], row.published_at)
        for row in connection.execute(query)
    ]
    if stored and not any(build.has([file.sha256 for file in stored.files]) for build in builds):
        builds.append(PublishedBuild.of(stored))
    return builds


def _kinds(repairs: Iterable[Repair]) -> set[tuple[str, str]]:
    return {(repair.output, repair.action) for repair in repairs}


class Faults:
    """What would go wrong if a vendor's stock compiler were given a source as it is. Every refusal says so."""

    def __init__(self, database: Database, namespace: str) -> None:
        self._database = database
        self._namespace = namespace

    def link(self, key: str, provider: str, digests: Iterable[str]) -> None:
        """Record that the model and the weight files with these digests lead to `key`. That outlives its artifact."""
        files = sorted(set(digests))
        row = {"namespace": self._namespace, "key": key, "source": digest_of(files)}
        with self._database.write() as connection:
            connection.execute(delete(key_sources).filter_by(**row))
            connection.execute(insert(key_sources), row | {"digest": files[0], "files": files, "provider": provider})

    def of(self, digests: Collection[str]) -> list[dict[str, str]]:
        """Return the faults of each source whose files are all among these, as a problem lists them."""
        ordered, given, columns = sorted(digests), set(digests), key_sources.c
        same_key = (disproofs.c.namespace == columns.namespace) & (disproofs.c.key == columns.key)
        query = select(columns.provider, columns.files, disproofs.c.record).join(disproofs, same_key)
        query = query.where(columns.namespace == self._namespace).order_by(columns.provider, columns.key)
        details: dict[str, dict[str, None]] = {}
        with self._database.read() as connection:
            for start in range(0, len(ordered), _DIGESTS_IN_A_QUERY):
                some = columns.digest.in_(ordered[start : start + _DIGESTS_IN_A_QUERY])
                for row in connection.execute(query.where(some)).all():
                    if given.issuperset(row.files):
                        details.setdefault(row.provider, {}).update(dict.fromkeys(parse_record(row.record).faults()))
        return [
            {"provider": provider, "detail": detail}
            for provider, found in details.items()
            for detail in list(found)[:_FOR_EACH_PROVIDER]
        ]

    def add_to(self, problem: Problem, digests: Collection[str]) -> None:
        """Give the refusal of a request for these files the `faults` that are known now, if the index can be read."""
        if not digests or isinstance(problem, Outage):  # asking would only make the answer wait
            return
        with contextlib.suppress(Outage, OSError):
            if found := self.of(digests):
                problem.extra["faults"] = found
            else:
                problem.extra.pop("faults", None)
