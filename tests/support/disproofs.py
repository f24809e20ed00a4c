"""Disprove a sound artifact in a data folder, as a failed proof would, and repair it."""

import contextlib
from datetime import UTC, datetime

from sqlalchemy import select

from epcache.config.settings import load_settings
from epcache.store.index.schema import aliases
from epcache.store.namespace.cache import Cache
from epcache.store.store import Store
from epcache_client.protocol.manifest import Disproof

DETAIL = "Output 'y' is NaN."


@contextlib.contextmanager
def cache_in(data):
    settings = load_settings(None, data_dir=data)
    with contextlib.closing(Store(settings)) as store:
        yield Cache(settings, store, "default")


def disproof_of(digests, detail=DETAIL):
    return Disproof(at=datetime.now(UTC), detail=detail, samples=None, files=digests)


def disprove(data, answer, samples=None):
    """`answer` is anything with a key."""
    with cache_in(data) as cache:
        digests = [file.sha256 for file in cache.manifest(answer["key"]).files]
        cache.disproofs.disprove(answer["key"], disproof_of(digests), samples or {})


def repair(data, answer, other):
    """Publish the files of the artifact `other` under the key of `answer`, whose requests lead there as before."""
    with cache_in(data) as cache:
        with cache.store.database.read() as connection:
            requests = connection.scalars(select(aliases.c.request_key).filter_by(key=answer["key"])).all()
        key, manifest = answer["key"], cache.manifest(other["key"])
        cache.artifacts.publish([manifest.model_copy(update={"key": key})], {key: None})
        cache.artifacts.link_requests(dict.fromkeys(requests, key), {key: []})


def check_copy(server, answer):
    digests = [file["sha256"] for file in answer["files"]]
    return server.http.get(f"/v1/artifacts/{answer['key']}/copy", params={"sha256": digests})
