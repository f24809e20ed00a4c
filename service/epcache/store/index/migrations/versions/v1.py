"""Store format 1."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, Integer, String, Text

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "artifacts",
        Column("namespace", String, primary_key=True),
        Column("key", String, primary_key=True),
        Column("manifest", Text, nullable=False),
        Column("used_at", Double, nullable=False),
        Column("pinned", Boolean, nullable=False),
    )
    op.create_index("artifacts_by_use", "artifacts", ["used_at"])
    op.create_table(
        "aliases",
        Column("namespace", String, primary_key=True),
        Column("request_key", String, primary_key=True),
        Column("key", String, nullable=False),
    )
    op.create_index("aliases_by_key", "aliases", ["namespace", "key"])
    op.create_table(
        "blobs",
        Column("namespace", String, primary_key=True),
        Column("digest", String, primary_key=True),
        Column("size", BigInteger, nullable=False),
        Column("stamp", String),
    )
    op.create_table(
        "holds",
        Column("namespace", String, primary_key=True),
        Column("digest", String, primary_key=True),
        Column("owner", String, primary_key=True),
        Column("expires_at", Double),
    )
    op.create_index("holds_by_owner", "holds", ["owner"])
    op.create_index("holds_by_expiry", "holds", ["expires_at"])
    op.create_table(
        "jobs",
        Column("id", String, primary_key=True),
        Column("namespace", String, nullable=False),
        Column("identity", String),
        Column("status", String, nullable=False),
        Column("phase", String),
        Column("request", JSON, nullable=False),
        Column("results", JSON, nullable=False),
        Column("problem", JSON),
        Column("outcomes", JSON, nullable=False),
        Column("need", String, nullable=False),
        Column("pool", String),
        Column("round", Integer, nullable=False),
        Column("worker", String),
        Column("attempts", Integer, nullable=False),
        Column("created_at", Double, nullable=False),
        Column("started_at", Double),
        Column("finished_at", Double),
        Column("log", Text, nullable=False),
    )
    op.create_index("jobs_by_identity", "jobs", ["namespace", "identity"], unique=True)
    op.create_index("jobs_by_time", "jobs", ["namespace", "created_at"])
    op.create_index("jobs_by_status", "jobs", ["status"])
    op.create_table(
        "pools",
        Column("name", String, primary_key=True),
        Column("offers", JSON, nullable=False),
        Column("announced_at", Double, nullable=False),
    )
    op.create_table(
        "workers",
        Column("id", String, primary_key=True),
        Column("pool", String, nullable=False),
        Column("host", String, nullable=False),
        Column("jobs", Integer, nullable=False),
        Column("memory", BigInteger, nullable=False),
        Column("draining", Boolean, nullable=False),
        Column("expires_at", Double, nullable=False),
    )
    op.create_table(
        "claims",
        Column("name", String, primary_key=True),
        Column("owner", String, nullable=False),
        Column("expires_at", Double, nullable=False),
    )
    op.create_table(
        "tokens",
        Column("id", String, primary_key=True),
        Column("digest", String, nullable=False),
        Column("name", String, nullable=False),
        Column("namespace", String, nullable=False),
        Column("scope", String, nullable=False),
        Column("created_at", Double, nullable=False),
        Column("expires_at", Double),
        Column("revoked", Boolean, nullable=False),
    )
    op.create_table(
        "measurements",
        Column("name", String, primary_key=True),
        Column("target", String, primary_key=True),
        Column("power", Integer, primary_key=True, autoincrement=False),
        Column("count", BigInteger, nullable=False),
        Column("total", Double, nullable=False),
    )
