"""List the artifacts of one namespace. Looking at them is no use of them."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError
from sqlalchemy import ColumnElement, Connection, Select, or_, select, tuple_

from epcache.domain import keys
from epcache.store.index.database import Database
from epcache.store.index.schema import artifact_sources, artifacts
from epcache.store.index.search import matching
from epcache.store.namespace.artifacts import no_such_artifact
from epcache_client.protocol.listings import ArtifactSummary
from epcache_client.protocol.manifest import Manifest

CURSOR_PATTERN = r"^\d{1,19}(\.\d{1,20})?-[0-9a-f]{64}$"


@dataclass(frozen=True)
class ArtifactQuery:
    limit: int
    after: str = ""
    """The last key of the page before."""
    cursor: str = ""
    """In its place, the last summary's cursor, which holds even if that artifact has been used or deleted since."""
    search: str = ""
    by_use: bool = False
    sources: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """If there are any, only the artifacts of these versions. Each has the source digests of its models."""


def list_artifacts(database: Database, namespace: str, wanted: ArtifactQuery) -> list[ArtifactSummary]:
    """Return a page of artifacts: in the order of their keys or, `by_use`, the last used first."""
    columns = artifacts.c
    query = select(artifacts).filter_by(namespace=namespace).limit(wanted.limit)
    query = query.where(matching(wanted.search, columns.key, columns.title, columns.target, columns.labels))
    digests = {digest for each in wanted.sources.values() for digest in each}
    links = select(artifact_sources).filter_by(namespace=namespace).where(artifact_sources.c.source_digest.in_(digests))
    if wanted.sources:
        linked = columns.key.in_(links.with_only_columns(artifact_sources.c.key))
        # Releases before store format 4 recorded only the title.
        by_title = columns.source_digest.is_(None) & columns.title.in_(wanted.sources)
        query = query.where(or_(linked, columns.source_digest.in_(digests), by_title))
    with database.read() as connection:
        rows = connection.execute(_in_order(connection, namespace, query, wanted)).all()
        pairs = {(link.source_digest, link.key) for link in connection.execute(links)} if digests else set()
    summaries = []
    for row in rows:
        with contextlib.suppress(ValidationError):  # fsck reports those
            summaries.append(_summary(row, [each for each in wanted.sources if _is_of(row, each, wanted, pairs)]))
    return summaries


def _is_of(row: Any, version: str, wanted: ArtifactQuery, links: set[tuple[str, str]]) -> bool:
    is_linked = any(each == row.source_digest or (each, row.key) in links for each in wanted.sources[version])
    return is_linked or (row.source_digest, row.title) == (None, version)


def _in_order(connection: Connection, namespace: str, query: Select[Any], wanted: ArtifactQuery) -> Select[Any]:
    columns, (used_at, _, key) = artifacts.c, wanted.cursor.partition("-")
    if not wanted.by_use:
        return query.where(columns.key > (key or wanted.after)).order_by(columns.key)
    query = query.order_by(columns.used_at.desc(), columns.key.desc())
    if key:
        return query.where(_used_before(float(used_at), key))
    if wanted.after:
        last_use = connection.scalar(select(columns.used_at).filter_by(namespace=namespace, key=wanted.after))
        if last_use is None:
            raise no_such_artifact(wanted.after)
        return query.where(_used_before(last_use, wanted.after))
    return query


def _used_before(used_at: float, key: str) -> ColumnElement[bool]:
    return tuple_(artifacts.c.used_at, artifacts.c.key) < (used_at, key)


def _summary(row: Any, models: list[str]) -> ArtifactSummary:
    manifest = Manifest.model_validate_json(row.manifest)
    fields = {
        **row._asdict(),
        **manifest.model_dump(include={"target", "created_at", "pipeline", "disproved"}),
        "size": sum(file.size for file in manifest.files),
        "predates_checks": manifest.pipeline < keys.PIPELINE_VERSION,
        "spec": manifest.spec(),
        "verified": manifest.report.proof.verified,
        "on_device": any(proof.device for proof in manifest.proofs),
        "models": models,
        "cursor": f"{row.used_at!r}-{row.key}",
    }
    return ArtifactSummary.model_validate(fields)
