"""Store format 6: the chunk index of a blob, the sources of each artifact, and labels to search by."""

import contextlib
import json

from alembic import op
from sqlalchemy import JSON, Column, LargeBinary, String, Text, column, select, table, tuple_

from epcache.store.index.search import labels_of

revision = "6"
down_revision = "5"

_PAGE = 500


def upgrade() -> None:
    op.add_column("blobs", Column("chunks", LargeBinary))
    op.create_table(
        "artifact_sources", *(Column(name, String, primary_key=True) for name in ("namespace", "source_digest", "key"))
    )
    op.create_index("artifact_sources_by_key", "artifact_sources", ["namespace", "key"])
    for name in ("artifacts", "jobs"):
        op.add_column(name, Column("labels", Text))
    _label_artifacts()
    _label_jobs()


def _label_artifacts() -> None:
    artifacts = table("artifacts", *map(column, ("namespace", "key", "manifest", "labels")))
    order, last, connection = (artifacts.c.namespace, artifacts.c.key), ("", ""), op.get_bind()
    while rows := connection.execute(
        select(artifacts).where(tuple_(*order) > last).order_by(*order).limit(_PAGE)
    ).all():
        for row in rows:
            with contextlib.suppress(ValueError, KeyError):  # fsck reports a manifest that is unreadable
                manifest = json.loads(row.manifest)
                origin = manifest.get("origin")
                spec = origin["spec"] if origin else {"shapes": manifest["report"]["preparation"]["shapes_fixed"]}
                own = artifacts.update().filter_by(namespace=row.namespace, key=row.key)
                connection.execute(own.values(labels=labels_of(spec)))
        last = (rows[-1].namespace, rows[-1].key)


def _label_jobs() -> None:
    jobs = table("jobs", column("id"), column("request", JSON), column("problem", JSON), column("labels"))
    last, connection = "", op.get_bind()
    while rows := connection.execute(select(jobs).where(jobs.c.id > last).order_by(jobs.c.id).limit(_PAGE)).all():
        for row in rows:
            labels = [*dict.fromkeys(map(labels_of, row.request["builds"])), (row.problem or {}).get("code", "")]
            connection.execute(jobs.update().filter_by(id=row.id).values(labels=" ".join(labels)))
        last = rows[-1].id
