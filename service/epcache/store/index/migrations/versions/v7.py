"""Store format 7: each key's builds and sources, who asked for a job, results in registries, the index's identity."""

import contextlib
import hashlib
import json
import secrets
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any

from alembic import op
from sqlalchemy import JSON, Boolean, Column, Double, Select, String, column, select, table, tuple_

revision = "7"
down_revision = "6"

_PAGE = 500


def upgrade() -> None:
    builds = op.create_table(
        "published_builds",
        *_primary_key("namespace", "key", "model"),
        Column("files", JSON, nullable=False),
        Column("embedded", String),
        Column("repairs", JSON, nullable=False),
        Column("published_at", Double, nullable=False),
    )
    sources = op.create_table(
        "key_sources",
        *_primary_key("namespace", "key", "source"),
        Column("digest", String, nullable=False),
        Column("files", JSON, nullable=False),
        Column("provider", String, nullable=False),
    )
    op.create_index("key_sources_by_digest", "key_sources", ["namespace", "digest"])
    op.create_table(
        "registry_results",
        *_primary_key("hook", "lane", "place", "key"),
        Column("namespace", String, nullable=False),
        Column("record", JSON, nullable=False),
    )
    op.create_index("registry_results_by_key", "registry_results", ["namespace", "key"])
    identity = op.create_table(
        "index_identity", Column("id", String, nullable=False), Column("predates_binding", Boolean, nullable=False)
    )
    op.add_column("jobs", Column("asked_by", JSON))

    is_upgrade = op.get_context().config.attributes["stored_format"] > 0  # type: ignore[union-attr]
    op.bulk_insert(identity, [{"id": secrets.token_hex(16), "predates_binding": is_upgrade}])
    found = {(row["namespace"], row["key"], row["source"]): row for row in _sources_in_jobs()}
    for build, source in _stored_artifacts():
        op.get_bind().execute(builds.insert(), build)
        if source:
            found[source["namespace"], source["key"], source["source"]] = source
    op.bulk_insert(sources, list(found.values()))


def _primary_key(*names: str) -> list[Column[str]]:
    return [Column(name, String, primary_key=True) for name in names]


def _stored_artifacts() -> Iterator[tuple[dict[str, Any], dict[str, Any] | None]]:
    """Yield each artifact's build, and its source if that is still held."""
    artifacts = table("artifacts", *map(column, ("namespace", "key", "manifest")))
    holds = table("holds", *map(column, ("namespace", "owner", "digest", "expires_at")))
    for row in _paged(select(artifacts), "namespace", "key"):
        own = select(holds.c.digest).filter_by(namespace=row.namespace, owner=f"source:{row.key}", expires_at=None)
        held = op.get_bind().scalars(own).all()
        with contextlib.suppress(ValueError, KeyError):  # fsck reports a manifest that is unreadable
            manifest = json.loads(row.manifest)
            files = [file["sha256"] for file in manifest["files"]]
            build = {"namespace": row.namespace, "key": row.key, "model": files[0], "files": files}
            build["embedded"] = (manifest["embedded"] or {}).get("sha256")
            build["repairs"] = manifest["report"].get("repairs", [])
            build["published_at"] = datetime.fromisoformat(manifest["created_at"]).timestamp()
            yield build, _source(row.namespace, row.key, manifest["provider"], held) if held else None


def _sources_in_jobs() -> Iterator[dict[str, Any]]:
    """Yield the sources that jobs still name, whose artifacts may be gone."""
    jobs = table("jobs", column("id"), column("namespace"), column("request", JSON), column("results", JSON))
    for row in _paged(select(jobs), "id"):
        for build, result in zip(row.request["builds"], row.results, strict=False):
            files = [build["model"], *build.get("files", {}).values()]
            yield _source(row.namespace, result["key"], result["provider"], files)


def _source(namespace: str, key: str, provider: str, digests: Iterable[str]) -> dict[str, Any]:
    files = sorted(set(digests))
    row = {"namespace": namespace, "key": key, "source": hashlib.sha256(json.dumps(files).encode()).hexdigest()}
    return row | {"digest": files[0], "files": files, "provider": provider}


def _paged(query: Select[Any], *names: str) -> Iterator[Any]:
    order, last = [query.selected_columns[name] for name in names], ("",) * len(names)
    while rows := op.get_bind().execute(query.where(tuple_(*order) > last).order_by(*order).limit(_PAGE)).all():
        yield from rows
        last = tuple(getattr(rows[-1], name) for name in names)
