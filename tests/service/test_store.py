import contextlib

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from epcache.problems import Problem
from epcache.store import holds, schema
from epcache.store.store import Store
from support import models
from support.servers import sha256

DIGEST = sha256(b"bytes")


@pytest.fixture
def store(tmp_path):
    with contextlib.closing(Store(tmp_path / "data")) as opened:
        yield opened


def upload(store, namespace="default"):
    with store.scratch() as scratch:
        store.put_upload(namespace, scratch, DIGEST, models.saved(b"bytes", scratch / "file"))


def test_the_migrations_give_the_schema(store):
    with store.database.read() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []


def test_a_newer_store_is_refused(store, tmp_path):
    with store.database.write() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '999'")
    with pytest.raises(Problem, match="newer epcache"):
        Store(tmp_path / "data")


def test_an_upload_expires_unless_it_is_in_use_and_namespaces_are_apart(store, monkeypatch):
    upload(store, "other")
    assert store.blobs.size("default", DIGEST) is None
    monkeypatch.setattr(holds, "UPLOAD_SECONDS", -1)
    with store.scratch() as scratch:
        store.hold_for_now("default", scratch, [DIGEST])
        upload(store)
        store.sweep()
        assert scratch.is_dir()
        reader = store.blobs.open("default", DIGEST)
    assert (store.blobs.size("default", DIGEST), store.blobs.size("other", DIGEST)) == (None, 5)
    with contextlib.closing(reader):
        assert b"".join(reader.chunks(1, 3)) == b"yte"
