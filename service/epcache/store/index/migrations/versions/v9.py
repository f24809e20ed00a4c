"""Store format 9: reports, rollouts, snapshots, and what devices may have. Earlier releases cannot read its tokens."""

from alembic import op
from sqlalchemy import JSON, Boolean, Column, Double, Integer, String

revision = "9"
down_revision = "8"


def upgrade() -> None:
    op.add_column("model_versions", Column("device_source", Boolean))
    op.add_column("model_versions", Column("credits", JSON))
    op.add_column("jobs", Column("bundles", JSON))
    op.add_column("model_aliases", Column("candidate", String))
    op.add_column("model_aliases", Column("rollout", JSON))
    op.create_table(
        "alias_moves",
        *_key("name", "alias"),
        Column("number", Integer, primary_key=True, autoincrement=False),
        Column("record", JSON, nullable=False),
    )
    op.create_table("model_settings", *_key("name"), Column("build_for_fleet", Boolean, nullable=False))
    op.create_table("version_results", *_key("key", "name", "version"), Column("holds_source", Boolean, nullable=False))
    op.create_table(
        "snapshot_digests",
        *_key("name", "digest", "commit_id", "form"),
        *(Column(name, String, nullable=False) for name in ("version", "target")),
        *(Column(name, String) for name in ("toolchain", "layer")),
        Column("noted_at", Double, nullable=False),
    )
    op.create_table(
        "machine_reports",
        *_key("name", "tag", "machine", "asked"),
        *(Column(name, String, nullable=False) for name in ("kind", "origin", "self_test")),
        *(Column(name, String) for name in ("version", "target", "key", "problem", "failed_version", "failed_key")),
        Column("may_compile", Boolean, nullable=False),
        Column("load_seconds", Double),
        Column("reported_at", Double, nullable=False),
    )
    op.create_index("machine_reports_by_time", "machine_reports", ["reported_at"])
    op.create_index("machine_reports_by_failure", "machine_reports", ["namespace", "name", "tag", "failed_version"])
    op.create_table(
        "machine_kinds",
        *_key("name", "kind"),
        Column("request", JSON, nullable=False),
        Column("seen_at", Double, nullable=False),
    )
    op.create_table("fleet_tasks", *_key("name", "version", "kind", "failed_key"), Column("due_at", Double))
    op.create_index("fleet_tasks_by_time", "fleet_tasks", ["due_at"])


def _key(*names: str) -> list[Column[str]]:
    return [Column(name, String, primary_key=True) for name in ("namespace", *names)]
