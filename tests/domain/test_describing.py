"""An index is made once, however many ask, and lasts as long as its blob."""

import contextlib
import threading

import pytest

from epcache.app import chunk_indexes as describing
from epcache.app.chunk_indexes import Describer
from epcache.domain.downloads import StoredPiece
from epcache.store.index.schema import blobs
from epcache.store.namespace.stored_files import ChunkIndexes
from epcache_base.problems import Problem
from support import models
from support.disproofs import cache_in
from support.relatives import noise
from support.servers import sha256

SIZE = 1 << 20


@pytest.fixture
def cache(tmp_path):
    with cache_in(tmp_path / "data") as opened:
        yield opened


@pytest.fixture
def stored(cache, tmp_path):
    """Gives a file, which is held for a block."""
    data = noise(SIZE)

    @contextlib.contextmanager
    def hold():
        with cache.store.task() as task:
            cache.files.put(task, {sha256(data): models.saved(data, tmp_path / "blob")})
            yield StoredPiece([(sha256(data), 0, SIZE)], sha256(data))

    return hold


def test_all_who_ask_two_servers_at_once_share_one_pass(cache, stored, monkeypatch):
    passes, all_have_asked = [], threading.Event()

    def counted(*arguments, chunks_in=describing.chunks_in):
        passes.append(all_have_asked.wait())
        return chunks_in(*arguments)

    monkeypatch.setattr(describing, "chunks_in", counted)
    servers = [Describer(threading.Event()) for _ in range(2)]
    with stored() as file:
        waiting = [server.new_index(cache, file) for server in servers * 20]
        assert servers[0].sample(cache, file).result()  # which does not wait for them
        all_have_asked.set()
        (index,) = {each.result() for each in waiting}
        assert Describer(threading.Event()).stored_index(cache, file).result() == index
    assert (len(passes), len(set(waiting))) == (1, 2)


def test_an_index_goes_with_its_blob_and_a_damaged_one_is_made_again(cache, stored):
    indexes = ChunkIndexes(cache.store.database, cache.namespace)
    with stored() as file:
        index = Describer(threading.Event()).new_index(cache, file).result()
        assert indexes.get(file.sha256)
        assert ChunkIndexes(cache.store.database, "other").get(file.sha256) is None
        with cache.store.database.write() as connection:
            connection.execute(blobs.update().values(chunks=index[:-1]))
        assert Describer(threading.Event()).stored_index(cache, file).result() is None
        assert Describer(threading.Event()).new_index(cache, file).result() == index
    with pytest.raises(Problem, match="gone"):
        Describer(threading.Event()).new_index(cache, file).result()
    with stored():
        assert indexes.get(file.sha256) is None


def test_a_server_that_stops_leaves_its_index_unfinished(cache, stored):
    (stopping := threading.Event()).set()
    with stored() as file, pytest.raises(Problem, match="stopping"):
        Describer(stopping).new_index(cache, file).result()
