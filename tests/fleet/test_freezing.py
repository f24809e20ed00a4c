"""A server that is frozen counts as down, and one that is only slow does not."""

import contextlib
import os
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from unittest import mock

import anyio
import pytest
from sqlalchemy import select, text

from epcache.config.settings import Settings
from epcache.domain.errors import Outage
from epcache.store import watchdog
from epcache.store.blobs.object_store import ObjectBlobs
from epcache.store.index.database import Database, postgres_url
from epcache.store.index.holds import RELEASED
from epcache.store.index.schema import holds, tokens
from epcache.store.store import Store
from support import models
from support.infrastructure import BUCKET
from support.servers import eventually, sha256

MIB = 1 << 20
FROZEN_SECONDS = 1.5


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(watchdog, "_SLOW_SECONDS", 0.1)
    monkeypatch.setattr(watchdog, "_FROZEN_SECONDS", FROZEN_SECONDS)


@pytest.fixture
def proxy(fleet):
    return fleet.proxy(fleet.s3.url)


@pytest.fixture
def blobs(fleet, proxy, monkeypatch):
    for name, value in (fleet.s3.variables | {"AWS_ENDPOINT_URL": proxy.url}).items():
        monkeypatch.setenv(name, value)
    return ObjectBlobs(fleet.settings["store_url"], instance_credentials=False)


@pytest.fixture
def database(fleet):
    with contextlib.closing(Database(postgres_url(fleet.settings["database_url"]))) as opened:
        yield opened


def works(call):
    with contextlib.suppress(Outage):
        call()
        return True


def write(database):
    with database.write() as connection:
        connection.execute(select(tokens))


def test_slow_calls_last_while_their_server_answers(fleet, blobs, proxy, database, tmp_path):
    data = os.urandom(6 * MIB)
    proxy.faults = {"up": (MIB, "hold")}
    with ThreadPoolExecutor(2) as pool, database.write() as connection:
        upload = pool.submit(blobs.put, "default", sha256(data), models.saved(data, tmp_path / "blob"))
        next_writer = pool.submit(write, database)
        eventually(proxy.holding.is_set, "a part is held up")
        connection.execute(text(f"SELECT pg_sleep({FROZEN_SECONDS + 0.5})"))
        proxy.release()
        connection.rollback()
        upload.result(), next_writer.result()
    assert fleet.blobs() == {sha256(data): len(data)}


def test_calls_under_way_and_new_ones_fail_until_the_servers_thaw(fleet, postgres, blobs, database, tmp_path):
    data = os.urandom(32 * MIB)  # more than the sockets' buffers take
    digest, file, other = sha256(data), models.saved(data, tmp_path / "blob"), sha256(b"other")
    blobs.put("default", digest, file)
    download = blobs.open("default", digest).chunks(0, len(data))
    next(download)
    calls = [blobs.ping, lambda: list(download), lambda: blobs.put("default", other, file)]
    calls += [lambda: blobs.abort_unfinished(lambda *_: False), *[lambda: write(database)] * 20]
    with ThreadPoolExecutor(len(calls)) as pool, fleet.s3.frozen(), postgres.frozen():
        assert not any(pool.map(works, calls))
        assert blobs.is_frozen
        assert not works(lambda: blobs.stat("default", digest))
    eventually(lambda: works(blobs.ping) and works(lambda: write(database)), "both answer again", 30)
    eventually(lambda: works(lambda: blobs.delete("default", other)), "the upload that was given up ends", 30)
    assert (fleet.blobs(), fleet.s3.unfinished(fleet.prefix)) == ({digest: len(data)}, [])


def test_a_blob_is_not_put_while_a_deletion_that_was_given_up_may_still_arrive(fleet, blobs, proxy, tmp_path):
    digest, file = sha256(b"blob"), models.saved(b"blob", tmp_path / "blob")
    proxy.faults = {"up": (0, "hold")}
    with ThreadPoolExecutor(1) as pool:
        deletion = pool.submit(blobs.delete, "default", digest)
        eventually(proxy.holding.is_set, "the deletion is held up")
        put_meanwhile = works(lambda: blobs.put("default", digest, file))
        proxy.release()
        deletion.result()
    assert not put_meanwhile
    blobs.put("default", digest, file)
    assert fleet.s3.client.head_object(Bucket=BUCKET, Key=f"{fleet.prefix}/blobs/default/{digest[:2]}/{digest}")


def test_a_late_answer_does_not_hide_a_freeze(monkeypatch):
    monkeypatch.setattr(watchdog, "_FROZEN_SECONDS", 0.3)
    thawed = threading.Event()
    guard = watchdog.Watchdog("The store", thawed.wait)
    guard.note_timeout(time.monotonic())
    guard.note_answer()
    assert not works(lambda: guard.call(lambda: thawed.wait(30)))
    thawed.set()


def test_bytes_from_a_buffer_do_not_hide_a_freeze(monkeypatch):
    monkeypatch.setattr(watchdog, "_FROZEN_SECONDS", 0.3)
    thawed = threading.Event()
    guard = watchdog.Watchdog("The store", thawed.wait)
    guard.note_timeout(time.monotonic())
    eventually(lambda: not works(lambda: guard.call(bytes, may_be_local=True)), "it counts as frozen", 30)
    thawed.set()


def test_a_blobs_lock_is_held_until_a_deletion_that_was_given_up_has_ended(tmp_path, monkeypatch):
    outcome, digest = Future(), sha256(b"blob")

    def is_free():
        with store.locks.attempt(f"blob:default:{digest}") as locked:
            return locked

    with contextlib.closing(Store(Settings(data_dir=tmp_path))) as store:
        monkeypatch.setattr(store.blobs, "delete", mock.Mock(side_effect=watchdog.GivenUp("The store", outcome)))
        with store.database.write() as connection:
            hold = {"namespace": "default", "digest": digest, "owner": "test", "expires_at": RELEASED}
            connection.execute(holds.insert(), hold)
        store.collector.collect()
        assert not is_free()
        outcome.set_result(None)
        assert is_free()


def test_calls_that_hang_leave_the_threads_to_other_requests(monkeypatch):
    monkeypatch.setattr(watchdog, "_FROZEN_SECONDS", 600)
    thawed = threading.Event()
    guard = watchdog.Watchdog("The store", thawed.wait)

    async def requests():
        limiter = anyio.to_thread.current_default_thread_limiter()
        threads = limiter.total_tokens
        async with anyio.create_task_group() as group:
            for _ in range(3 * threads):
                group.start_soon(anyio.to_thread.run_sync, guard.call, thawed.wait)
            await anyio.wait_all_tasks_blocked()
            with anyio.move_on_after(30) as waiting:
                await anyio.to_thread.run_sync(lambda: None)
            thawed.set()
        assert not waiting.cancelled_caught
        assert limiter.total_tokens == threads

    anyio.run(requests)


def test_the_queues_transactions_end_when_they_idle_and_its_sessions_keep_no_setting(database):
    setting = text("SHOW idle_in_transaction_session_timeout")
    with database.queue_engine.begin() as connection:
        assert connection.scalar(setting) == "1min"
    with database.queue_engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        assert connection.scalar(setting) == "0"
