"""An object store belongs to one index."""

import contextlib

import pytest

from epcache.config.settings import Settings
from epcache.domain.errors import Outage
from epcache.store.index.schema import index_identity
from epcache.store.namespace.cache import Cache
from epcache.store.store import Store
from epcache_base.problems import Problem
from support import models
from support.infrastructure import BUCKET
from support.servers import sha256

CONTENT = b"weights"


@pytest.fixture
def open_index(fleet, monkeypatch, tmp_path):
    """Opens the fleet's store with the index at a URL, or with None, one on SQLite."""
    for name, each in fleet.s3.variables.items():
        monkeypatch.setenv(name, each)
    with contextlib.ExitStack() as stack:

        def opened(url):
            settings = Settings(data_dir=tmp_path / "data", database_url=url, store_url=fleet.settings["store_url"])
            return Cache(settings, stack.enter_context(contextlib.closing(Store(settings))), "default")

        yield opened


def upload(cache, tmp_path):
    with cache.store.task() as task:
        cache.files.put_upload(task, sha256(CONTENT), models.saved(CONTENT, tmp_path / "upload"))


def unbind(fleet):
    """Leaves the store as an earlier release did."""
    fleet.s3.client.delete_object(Bucket=BUCKET, Key=f"{fleet.prefix}/index-id")


def test_a_second_index_is_refused_until_it_adopts_the_store(fleet, postgres, open_index, tmp_path):
    first, other = open_index(fleet.settings["database_url"]), postgres.new_database()
    upload(first, tmp_path)
    with pytest.raises(Problem, match="belongs to another index"):
        open_index(None)
    assert [each["ok"] for each in fleet.json("doctor", database_url=other, status=3)["checks"]] == [True, False]

    fleet.run("fsck", "--adopt-store", database_url=other)
    open_index(other).store.blobs.ping()
    first.files.release_uploads([sha256(CONTENT)])
    first.store.collector.collect()
    assert list(fleet.blobs()) == [sha256(CONTENT)]
    with pytest.raises(Outage, match="another index"):
        first.store.blobs.ping()


def test_a_store_of_an_earlier_release_goes_to_the_index_that_filled_it(fleet, postgres, open_index, tmp_path):
    own = open_index(fleet.settings["database_url"])
    upload(own, tmp_path)
    unbind(fleet)
    for stranger in (None, postgres.new_database()):
        with pytest.raises(Problem, match="belongs to another index"):
            open_index(stranger)
    open_index(fleet.settings["database_url"])

    # Its cache is empty, but for an object that was left over.
    own.files.release_uploads([sha256(CONTENT)])
    own.store.collector.collect()
    fleet.overwrite("a" * 64, b"left over")
    with own.store.database.write() as connection:
        connection.execute(index_identity.update().values(predates_binding=True))
    unbind(fleet)
    open_index(fleet.settings["database_url"])
    assert "index-id" in fleet.s3.objects(fleet.prefix)


def test_a_copy_of_the_database_is_another_index(fleet, open_index):
    database = open_index(fleet.settings["database_url"]).store.database
    with database.write() as connection:  # as a dump is restored
        connection.exec_driver_sql("ALTER TABLE index_identity RENAME TO dumped")
        connection.exec_driver_sql("CREATE TABLE index_identity AS SELECT * FROM dumped")
    with pytest.raises(Problem, match="--adopt-store"):
        open_index(fleet.settings["database_url"])
