"""Which artifacts eviction removes, and which blobs go with them."""

import contextlib
from typing import NamedTuple

import pytest
from sqlalchemy import insert, select, update

from epcache.config.settings import Settings
from epcache.store.index import holds, schema
from epcache.store.retention import eviction
from epcache.store.retention.eviction import evict
from epcache.store.store import Store

DAY, SIZE = 86400, 100


class Artifact(NamedTuple):
    key: str
    days_unused: float
    blobs: str
    """One letter for each blob, of SIZE bytes."""
    source: str = ""
    pinned: bool = False
    namespace: str = "default"


class Case(NamedTuple):
    artifacts: list[Artifact]
    limits: dict
    evicted: list[tuple[str, str, int]]
    """Key, reason and bytes freed, in order."""
    blobs_left: str
    other_holds: dict = {}
    """By owner, the blobs that it holds for another day."""
    spare: tuple = ()
    spare_days: float = 0


# Neither the keys nor the rows are in the order of use.
OLD, MIDDLE, NEW = Artifact("old", 30, "a"), Artifact("middle", 20, "b"), Artifact("new", 10, "c")
THREE = [MIDDLE, NEW, OLD]
OLDEST, TWO_OLDEST = [("old", "quota", 100)], [("old", "quota", 100), ("middle", "quota", 100)]


def quota(size):
    return {"max_store_size": size}


def own_quota(size):
    return {"namespace_quotas": {"default": size}}


OTHERS = Artifact("other's", 40, "x", namespace="other")
CASES = {
    "no limits": Case(THREE, {}, [], "abc"),
    "exactly at the quota": Case(THREE, quota(300), [], "abc"),
    "one byte over the quota": Case(THREE, quota(299), OLDEST, "bc"),
    "down to the quota and no further": Case(THREE, quota(100), TWO_OLDEST, "c"),
    "age": Case(THREE, {"max_age_days": 15}, [("old", "age", 100), ("middle", "age", 100)], "c"),
    "age within the quota": Case(THREE, quota(1000) | {"max_age_days": 25}, [("old", "age", 100)], "bc"),
    "age and then quota": Case(
        THREE, quota(100) | {"max_age_days": 25}, [("old", "age", 100), ("middle", "quota", 100)], "c"
    ),
    "a pin stays and counts": Case(
        [OLD._replace(pinned=True), MIDDLE, NEW], quota(200), [("middle", "quota", 100)], "ac"
    ),
    "a pin outlasts the age limit": Case([OLD._replace(pinned=True)], {"max_age_days": 1}, [], "a"),
    "the source goes too": Case([OLD._replace(source="s"), MIDDLE, NEW], quota(200), [("old", "quota", 200)], "bc"),
    "a shared blob counts once": Case([OLD, MIDDLE._replace(blobs="a"), NEW], quota(200), [], "ac"),
    "a shared blob goes with its last holder": Case(
        [OLD, MIDDLE._replace(blobs="a"), NEW], quota(100), [("old", "quota", 0), ("middle", "quota", 100)], "c"
    ),
    "a blob shared with a survivor stays": Case([OLD._replace(blobs="ac"), MIDDLE, NEW], quota(200), OLDEST, "bc"),
    "namespaces share the quota and no blob": Case(
        [OLD, NEW._replace(blobs="a", namespace="other")], quota(100), OLDEST, "a"
    ),
    "at its own quota": Case([*THREE, OTHERS], own_quota(300), [], "abcx"),
    "a namespace's quota evicts only its own": Case([*THREE, OTHERS], own_quota(299), OLDEST, "bcx"),
    "and does so first": Case([*THREE, OTHERS], own_quota(200) | quota(300), OLDEST, "bcx"),
    "the store's quota holds beside it": Case(
        [*THREE, OTHERS], own_quota(200) | quota(200), [*OLDEST, ("other's", "quota", 100)], "bc"
    ),
    "pins beyond its quota cost the others nothing": Case(
        [*(each._replace(pinned=True) for each in THREE), OTHERS], own_quota(100) | quota(200), [], "abcx"
    ),
    "a spared key": Case(THREE, quota(200), [("middle", "quota", 100)], "ac", spare=("old",)),
    "recent use spares": Case(THREE, quota(1), OLDEST, "bc", spare_days=25),
    "a named model's blob is not freed": Case(
        THREE, quota(200), [("old", "quota", 0), ("middle", "quota", 100)], "ac", {"model:m:1": "a"}
    ),
    "a job's blob counts": Case(THREE, quota(300), OLDEST, "bcx", {"job:1": "x"}),
    **{
        f"{owner} ends by itself": Case(THREE, quota(200), OLDEST, "abcx", {owner: "ax"})
        for owner in ("upload", "retry", "redirect", "task:1")
    },
}


@pytest.fixture
def store(tmp_path):
    with contextlib.closing(Store(Settings(data_dir=tmp_path))) as opened:
        yield opened


def fill(store, folder, artifacts, other_holds=None):
    now = store.database.now()
    held = [("default", owner, letters, now + DAY) for owner, letters in (other_holds or {}).items()]
    for each in artifacts:
        held += [(each.namespace, f"artifact:{each.key}", each.blobs, None)]
        held += [(each.namespace, f"source:{each.key}", each.source, None)]
    with store.database.write() as connection:
        for each in artifacts:
            row = {"namespace": each.namespace, "key": each.key}
            state = {"manifest": "{}", "used_at": now - each.days_unused * DAY, "pinned": each.pinned}
            connection.execute(insert(schema.artifacts), row | state)
            connection.execute(insert(schema.aliases), row | {"request_key": f"request for {each.key}"})
        for namespace, owner, letters, until in held:
            holds.hold(connection, namespace, owner, [letter * 64 for letter in letters], until)
        for namespace, letter in {(namespace, letter) for namespace, _, letters, _ in held for letter in letters}:
            (folder / "new").write_bytes(bytes(SIZE))
            store.blobs.put(namespace, letter * 64, folder / "new")
            connection.execute(insert(schema.blobs), {"namespace": namespace, "digest": letter * 64, "size": SIZE})


def keys_in(store, table):
    with store.database.read() as connection:
        return set(connection.scalars(select(table.c.key)))


def blobs_on_disk(folder):
    return "".join(sorted(path.name[0] for path in folder.glob("blobs/*/*/*")))


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_dry_run_names_what_eviction_then_removes(store, tmp_path, case):
    fill(store, tmp_path, case.artifacts, case.other_holds)
    keys, blobs = keys_in(store, schema.artifacts), blobs_on_disk(tmp_path)
    arguments = (store, Settings(**case.limits), store.database.now() - case.spare_days * DAY, case.spare)

    planned = evict(*arguments, dry_run=True)
    assert [(each.key, each.reason, each.freed_bytes) for each in planned] == case.evicted
    assert (keys_in(store, schema.artifacts), blobs_on_disk(tmp_path)) == (keys, blobs)

    assert evict(*arguments) == planned
    assert keys_in(store, schema.artifacts) == keys_in(store, schema.aliases) == keys - {each.key for each in planned}
    assert blobs_on_disk(tmp_path) == case.blobs_left


def test_artifacts_last_used_at_one_time_are_all_found_across_pages(store, tmp_path, monkeypatch):
    monkeypatch.setattr(eviction, "_PAGE", 2)
    fill(store, tmp_path, [Artifact(letter, 5, letter) for letter in "abcde"])
    assert [each.key for each in evict(store, Settings(max_age_days=1), store.database.now())] == list("abcde")


@pytest.mark.parametrize("change", [{"pinned": True}, {"used_at": 2e10}], ids=["pinned", "used"])
def test_an_artifact_that_changes_after_the_plan_stays(store, tmp_path, monkeypatch, change):
    fill(store, tmp_path, THREE)
    write = store.database.write

    def write_after_another_process():
        with write() as connection:
            connection.execute(update(schema.artifacts).filter_by(key="old").values(change))
        return write()

    monkeypatch.setattr(store.database, "write", write_after_another_process)
    assert [each.key for each in evict(store, Settings(**quota(100)), store.database.now())] == ["middle"]
    assert blobs_on_disk(tmp_path) == "ac"


class Bundle(NamedTuple):
    key: str
    days_unused: float
    artifacts: list[str]
    pinned: bool = False
    job: str | None = None


PART, OTHER_PART = Artifact("part", 30, "p"), Artifact("other part", 30, "q")
BUNDLE = Bundle("bundle", 30, ["part", "other part"])
BUNDLE_CASES = {
    "all goes, though less would do": ([PART, OTHER_PART, NEW], [BUNDLE], {"bundle", "part", "other part"}, "c"),
    "a used bundle keeps its parts": ([PART, OTHER_PART, NEW], [BUNDLE._replace(days_unused=1)], {"new"}, "pqz"),
    "a pinned one too": ([PART, OTHER_PART, NEW], [BUNDLE._replace(pinned=True)], {"new"}, "pqz"),
    "and one that waits for a job": ([PART, OTHER_PART, NEW], [BUNDLE._replace(job="1")], {"new"}, "pqz"),
    "a pinned part stays": ([PART._replace(pinned=True), OTHER_PART, NEW], [BUNDLE], {"bundle", "other part"}, "cp"),
    "so does one in use by itself": (
        [PART._replace(days_unused=5), OTHER_PART, NEW],
        [BUNDLE],
        {"bundle", "other part"},
        "cp",
    ),
    "and one that another bundle has": (
        [PART, OTHER_PART, NEW],
        [BUNDLE, Bundle("later", 1, ["part"])],
        {"bundle", "other part"},
        "cpz",
    ),
}


@pytest.mark.parametrize(("artifacts", "bundles", "evicted", "blobs_left"), BUNDLE_CASES.values(), ids=BUNDLE_CASES)
@pytest.mark.parametrize("limits", [quota(399), own_quota(399) | {"max_age_days": 29}], ids=["store", "namespace"])
def test_a_bundle_stays_or_goes_as_a_whole(store, tmp_path, artifacts, bundles, evicted, blobs_left, limits):
    fill(store, tmp_path, artifacts, {f"bundle:{each.key}": "z" for each in bundles})
    with store.database.write() as connection:
        for each in bundles:
            row = {"namespace": "default", "key": each.key, "pinned": each.pinned, "job": each.job}
            row |= dict.fromkeys(["layout", "contents", "title", "target"], "")
            connection.execute(insert(schema.bundles), row | {"used_at": store.database.now() - each.days_unused * DAY})
            members = [{"namespace": "default", "bundle": each.key, "artifact": part} for part in each.artifacts]
            connection.execute(insert(schema.bundle_members), members)
    before = keys_in(store, schema.artifacts) | keys_in(store, schema.bundles)
    arguments = (store, Settings(**limits), store.database.now())

    planned = evict(*arguments, dry_run=True)

    assert evict(*arguments) == planned
    assert {each.key for each in planned} == evicted
    assert sum(each.freed_bytes for each in planned) == SIZE * (4 - len(blobs_left))
    assert keys_in(store, schema.artifacts) | keys_in(store, schema.bundles) == before - evicted
    assert blobs_on_disk(tmp_path) == blobs_left
