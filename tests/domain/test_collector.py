"""A blob is deleted once all its holds have ended, and never before."""

import contextlib
import threading

import pytest
from sqlalchemy import insert, select

from epcache.config.settings import Settings
from epcache.domain.errors import Outage
from epcache.store.index import holds, schema
from epcache.store.store import Store

NAMESPACE, DIGEST = "default", "a" * 64
LOCK = f"blob:{NAMESPACE}:{DIGEST}"
OWNERS = [
    "artifact:k",
    "source:k",
    "samples:k",
    "job:1",
    "delivery:1",
    "model:m:1",
    "upload",
    "retry",
    "redirect",
    "task:1",
]


@pytest.fixture
def store(tmp_path):
    """A store with one blob, which nothing holds yet."""
    with contextlib.closing(Store(Settings(data_dir=tmp_path))) as opened:
        (tmp_path / "new").write_bytes(b"blob")
        opened.blobs.put(NAMESPACE, DIGEST, tmp_path / "new")
        with opened.database.write() as connection:
            connection.execute(insert(schema.blobs), {"namespace": NAMESPACE, "digest": DIGEST, "size": 4})
        yield opened


def hold(owner, seconds=None, namespace=NAMESPACE, how=holds.hold):
    def step(store):
        with store.database.write() as connection:
            how(connection, namespace, owner, [DIGEST], None if seconds is None else store.database.now() + seconds)

    return step


def release(owner, digests=None, namespace=NAMESPACE):
    def step(store):
        with store.database.write() as connection:
            holds.release(connection, namespace, owner, digests)

    return step


def collect(store):
    store.collector.collect()


def state(store):
    """Return whether the blob's bytes exist, whether its row does, and the owners that still have a row for it."""
    with store.database.read() as connection:
        is_listed = connection.execute(select(schema.blobs)).first() is not None
        owners = sorted(connection.scalars(select(schema.holds.c.owner).filter_by(namespace=NAMESPACE)))
    return store.blobs.stat(NAMESPACE, DIGEST) is not None, is_listed, owners


def kept(*owners):
    return True, True, list(owners)


DELETED = (False, False, [])
CASES = {
    "a hold that has not expired": ([hold("a", 60)], kept("a")),
    "a hold that has expired": ([hold("a", -1)], DELETED),
    "released before it expires": ([hold("a", 60), release("a")], DELETED),
    "one of two has expired": ([hold("a", -1), hold("b", 60)], kept("b")),
    "both have ended": ([hold("a", -1), hold("b"), release("b")], DELETED),
    "released twice": ([hold("a"), release("a"), collect, release("a")], DELETED),
    "released twice beside another hold": ([hold("a"), hold("b"), release("a"), release("a")], kept("b")),
    "held twice and released once": ([hold("a"), hold("a"), release("a")], DELETED),
    "held again after a release": ([hold("a"), release("a"), hold("a")], kept("a")),
    "held again after it expired": ([hold("a", -1), hold("a", 60)], kept("a")),
    "another blob is released": ([hold("a"), release("a", ["b" * 64])], kept("a")),
    "prolonging never shortens": ([hold("a", 60), hold("a", -1, how=holds.prolong)], kept("a")),
    "prolonging renews": ([hold("a", -1), hold("a", 60, how=holds.prolong)], kept("a")),
    "held in another namespace": ([hold("a", -1), hold("b", namespace="other")], DELETED),
    "released in another namespace": (
        [hold("a"), hold("a", namespace="other"), release("a", namespace="other")],
        kept("a"),
    ),
}


@pytest.mark.parametrize(("steps", "expected"), CASES.values(), ids=CASES)
def test_what_a_collection_leaves(store, steps, expected):
    for step in [*steps, collect]:
        step(store)
    assert state(store) == expected


@pytest.mark.parametrize("owner", OWNERS)
def test_each_kind_of_hold_keeps_a_blob_until_it_is_released(store, owner):
    for step in (hold(owner), hold("other", -1), collect):
        step(store)
    assert state(store) == kept(owner)
    release(owner)(store)
    collect(store)
    assert state(store) == DELETED


def test_a_locked_blob_waits_for_the_next_collection(store):
    hold("a", -1)(store)
    with store.locks.hold(LOCK):
        collect(store)
    assert state(store) == kept("a")
    collect(store)
    assert state(store) == DELETED


def test_a_hold_taken_after_the_collector_listed_the_blob_keeps_it(store, monkeypatch):
    hold("a", -1)(store)
    attempt = store.locks.attempt

    def attempt_after_a_new_hold(name):
        hold("b")(store)
        return attempt(name)

    monkeypatch.setattr(store.locks, "attempt", attempt_after_a_new_hold)
    collect(store)
    assert state(store) == kept("b")


def test_whoever_holds_a_blob_during_its_deletion_waits_until_it_is_gone(store, monkeypatch):
    hold("a", -1)(store)
    delete, seen = store.blobs.delete, []

    def use():
        hold("b")(store)
        store.collector.wait_for(NAMESPACE, [DIGEST])
        seen.append(store.blobs.stat(NAMESPACE, DIGEST))

    user = threading.Thread(target=use)

    def slow_delete(*blob):
        user.start()
        user.join(0.2)
        delete(*blob)

    monkeypatch.setattr(store.blobs, "delete", slow_delete)
    collect(store)
    user.join()
    assert (seen, state(store)) == ([None], (False, False, ["b"]))


def test_just_after_an_outage_only_released_holds_have_ended(store, monkeypatch):
    monkeypatch.setattr(store.database, "steady_for", lambda _: False)
    hold("a", -1)(store)
    collect(store)
    assert state(store) == kept("a")
    release("a")(store)
    collect(store)
    assert state(store) == DELETED


def test_a_deletion_that_fails_is_tried_again(store, monkeypatch):
    def unreachable(*_):
        raise Outage("The object store")

    hold("a", -1)(store)
    with monkeypatch.context() as patch:
        patch.setattr(store.blobs, "delete", unreachable)
        collect(store)
    assert state(store) == (True, False, ["a"])
    collect(store)
    assert state(store) == DELETED
