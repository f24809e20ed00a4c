"""When a server may repeat a hit."""

import asyncio
import contextlib
import threading

import pytest
from sqlalchemy import insert

from epcache.api import recent_hits
from epcache.api.recent_hits import REPEAT_SECONDS, HitMemory, RecentHit, RecentHits
from epcache.config.settings import Settings
from epcache.store.index import schema
from epcache.store.store import open_database


@pytest.fixture
def database(tmp_path):
    with contextlib.closing(open_database(Settings(data_dir=tmp_path))) as opened:
        yield opened


def test_the_revision_rises_with_a_committed_change_to_what_a_hit_reads(database):
    def rises(statement, *, fails=False):
        before = database.revision()
        with contextlib.suppress(KeyError), database.write() as connection:
            connection.execute(statement)
            if fails:
                raise KeyError
        return database.revision() > before

    use = schema.artifacts.update().values(used_at=1)
    assert rises(insert(schema.aliases).values(namespace="n", request_key="r", key="k"))
    assert rises(schema.model_aliases.delete())
    assert rises(use)
    assert not rises(use.execution_options(records_use=True))
    assert not rises(schema.holds.delete())
    assert not rises(schema.tokens.delete(), fails=True)


def test_hits_are_kept_until_the_index_changes_or_their_time_is_up(database):
    async def follow():
        memory = HitMemory(database)
        first = await memory.current()
        first.ends_at += 1000
        assert await memory.current() is first
        with database.write() as connection:
            connection.execute(schema.tokens.delete())
        second = await memory.current()
        assert second is not first
        second.ends_at -= REPEAT_SECONDS
        assert await memory.current() is not second

    asyncio.run(follow())


def test_requests_share_a_query_but_not_one_that_began_before_them():
    class Index:
        reads = 0
        has_begun, may_end = threading.Event(), threading.Event()

        def revision(self):
            self.reads += 1
            self.has_begun.set()
            assert self.may_end.wait(60)
            return self.reads

    async def ask():
        memory = HitMemory(index := Index())
        early = asyncio.create_task(memory.current())
        await asyncio.to_thread(index.has_begun.wait)
        late = [asyncio.create_task(memory.current()) for _ in range(3)]
        await asyncio.sleep(0)
        late.pop().cancel()
        index.may_end.set()
        return [each.revision for each in await asyncio.gather(early, *late)]

    assert asyncio.run(ask()) == [1, 2, 2]


def test_what_is_kept_is_bounded(monkeypatch):
    monkeypatch.setattr(recent_hits, "_MAX_BYTES", 10)
    recent = RecentHits(0, 0)
    for key in (b"a", b"a", b"b", b"c"):
        recent.keep_hit(key, RecentHit(bytes(5), "key", {}, {}))
    assert list(recent.hits) == [b"a", b"b"]
