"""Which pool gets a task, in which turn, and which pools can go."""

import contextlib
import heapq

import pytest

from epcache.config.settings import Settings
from epcache.domain.scheduling import FleetCatalog, Need, Pool, match, next_turn, require_worker, superseded
from epcache.store.index import schema
from epcache.store.store import Store
from epcache.store.workers import Fleet
from epcache_base.problems import Problem
from epcache_client.protocol.spec import Options
from support.catalogs import cpu, npu, offer

KNOWN = list(Options.model_fields)


def pool(name, *targets, slots=1, options=KNOWN, toolchain="default"):
    return Pool(name, {toolchain: offer(*targets)}, slots, options)


def need(fingerprint=cpu()["fingerprint"], options=()):  # noqa: B008
    return Need(toolchain="default", target=cpu()["name"], fingerprint=fingerprint, options=options)


@pytest.mark.parametrize(
    ("wanted", "candidate", "verdict"),
    [
        (need(), pool("p", cpu(), npu()), "able"),
        (need(), pool("p", npu()), "absent"),
        (need(), pool("p", cpu(), slots=0), "absent"),
        (need(), pool("p", cpu(), toolchain="other"), "absent"),
        (need(), pool("p", cpu(plugin="3")), "has plugin 3 in place of 2"),
        (need(fingerprint=None), pool("p", cpu(plugin="3")), "able"),
        (need(options=["cpu"]), pool("p", cpu()), "able"),
        (need(options=["dims"]), pool("p", cpu(), options=["dims"]), "able"),
        (need(options=["cpu"]), pool("p", cpu(), options=["dims"]), "does not know 'cpu'"),
        (need(options=["sparsity"]), pool("p", cpu()), "does not know 'sparsity'"),
    ],
)
def test_what_a_pool_must_have(wanted, candidate, verdict):
    found = match(wanted, [candidate])
    assert ("able" if found.able else [*found.shortfalls, "absent"][0]).startswith(verdict)
    if verdict == "able":
        require_worker(wanted, [candidate])
    else:
        with pytest.raises(Problem, match="No live worker"):
            require_worker(wanted, [candidate])


@pytest.mark.parametrize(
    ("pools", "load", "chosen"),
    [
        ([pool("a", cpu()), pool("b", cpu())], {"a": 1}, {"b"}),
        ([pool("a", cpu(), slots=4), pool("b", cpu())], {"a": 3, "b": 1}, {"a"}),
        ([pool("a", cpu()), pool("b", cpu())], {}, {"a", "b"}),
        ([pool("a", cpu(plugin="3"))], {}, {None}),
    ],
)
def test_the_least_busy_pool_is_chosen(pools, load, chosen):
    found = match(need(), pools)
    assert {found.choose(load) for _ in range(64)} == chosen


@pytest.mark.parametrize(
    ("events", "order"),
    [
        ("aaaabb", "ababaa"),
        ("aaaaa..b", "aaabaa"),
        ("aaaaaa...bbb", "aaaababab"),  # a newcomer is not owed the turns that went by
        ("aa..b.a.b.", "aabab"),
        ("aaa.b.c.b.c.", "aabacbc"),  # nor can newcomers keep a namespace from its turn
    ],
)
def test_namespaces_take_turns(events, order):
    """A letter is a task of that namespace, and at each dot the one slot takes the next task."""
    waiting, running, started = [], [], ""
    for arrival, event in enumerate(events + "." * len(events)):
        if event != ".":
            own_last = max((turn for turn, _, name in waiting + running if name == event), default=None)
            turn = next_turn(running[0][0] if running else None, waiting[0][0] if waiting else None, own_last)
            heapq.heappush(waiting, (turn, arrival, event))
        elif waiting:
            running = [heapq.heappop(waiting)]
            started += running[0][2]
    assert started == order


@pytest.mark.parametrize(
    ("pools", "names"),
    [
        ([pool("dead", cpu(), slots=0), pool("live", cpu(plugin="3"))], ["dead"]),
        ([pool("dead", cpu(), npu(), slots=0), pool("live", cpu())], []),
        ([pool("dead", cpu(), npu(), slots=0), pool("a", cpu()), pool("b", npu())], ["dead"]),
        ([pool("older", cpu(), slots=0), pool("newer", cpu(), slots=0)], ["older"]),
        ([pool("dead", cpu(), slots=0, toolchain="other"), pool("live", cpu())], []),
        ([pool("a", cpu()), pool("b", cpu())], []),
    ],
)
def test_a_dead_pool_goes_unless_a_hit_needs_its_target(pools, names):
    assert superseded(pools) == names


def test_the_last_pool_decides_what_a_target_is():
    catalog = FleetCatalog(lambda: [pool("old", cpu(), npu()), pool("new", cpu(plugin="3"))])
    assert catalog.offer("default")["targets"] == [cpu(plugin="3"), npu()]
    for pools, toolchain, code in [([], "default", "no_worker"), ([pool("p", cpu())], "other", "unknown_toolchain")]:
        with pytest.raises(Problem) as raised:
            FleetCatalog(pools.copy).offer(toolchain)
        assert raised.value.code == code


def test_a_lapsed_lease_kills_neither_the_worker_that_looks_nor_anyone_just_after_an_outage(tmp_path, monkeypatch):
    with contextlib.closing(Store(Settings(data_dir=tmp_path))) as store:
        fleet = Fleet(store)
        for name in ("own", "other"):
            row = {"id": name, "pool": name, "host": "h", "jobs": 1, "memory": 1, "draining": False}
            fleet.join(row, {"default": offer(cpu())})
            store.heartbeat.drop(name)
        with store.database.write() as connection:
            connection.execute(schema.workers.update().values(expires_at=1))
        for is_steady, alive, slots in [(False, {"own", "other"}, [1, 1]), (True, {"own"}, [0, 1])]:
            monkeypatch.setattr(store.database, "steady_for", lambda _, is_steady=is_steady: is_steady)
            assert fleet.remove_dead("own") == alive
            assert [each.slots for each in fleet.pools(count_lapsed=True)] == slots
        assert [each.slots for each in fleet.pools()] == [0, 0]
