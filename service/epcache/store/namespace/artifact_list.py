"""List the artifacts of one namespace. Looking at them is no use of them."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError
from sqlalchemy import or_, select

from epcache.domain import keys
from epcache.store.index.database import Database
from epcache.store.index.pages import PageQuery, cursor_of, read_page
from epcache.store.index.schema import artifact_sources, artifacts
from epcache.store.index.search import matching
from epcache_client.protocol.listings import ArtifactSummary
from epcache_client.protocol.manifest import Manifest

Sources = Mapping[str, Sequence[str]]
"""Versions, each with the source digests of its models."""


def list_artifacts(database: Database, namespace: str, wanted: PageQuery, sources: Sources) -> list[ArtifactSummary]:
    """Return a page of artifacts. If there are any `sources`, it has only theirs."""
    columns = artifacts.c
    query = select(artifacts).where(matching(wanted.search, columns.key, columns.title, columns.target, columns.labels))
    digests = {digest for each in sources.values() for digest in each}
    links = select(artifact_sources).filter_by(namespace=namespace).where(artifact_sources.c.source_digest.in_(digests))
    if sources:
        linked = columns.key.in_(links.with_only_columns(artifact_sources.c.key))
        # Releases before store format 4 recorded only the title.
        by_title = columns.source_digest.is_(None) & columns.title.in_(sources)
        query = query.where(or_(linked, columns.source_digest.in_(digests), by_title))
    with database.read() as connection:
        rows = read_page(connection, artifacts, namespace, query, wanted)
        pairs = {(link.source_digest, link.key) for link in connection.execute(links)} if digests else set()
    summaries = []
    for row in rows:
        with contextlib.suppress(ValidationError):  # fsck reports those
            summaries.append(_summary(row, [each for each in sources if _is_of(row, each, sources[each], pairs)]))
    return summaries


def _is_of(row: Any, version: str, digests: Sequence[str], links: set[tuple[str, str]]) -> bool:
    is_linked = any(each == row.source_digest or (each, row.key) in links for each in digests)
    return is_linked or (row.source_digest, row.title) == (None, version)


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
        "cursor": cursor_of(row),
    }
    return ArtifactSummary.model_validate(fields)
