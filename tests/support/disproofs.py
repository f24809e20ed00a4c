"""Disprove a sound artifact in a data folder, as a failed proof would."""

import contextlib
from datetime import UTC, datetime

from epcache.cache import Cache
from epcache.settings import load_settings
from epcache.store.store import Store
from epcache_client.manifest import Disproof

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


def check_copy(server, answer):
    digests = [file["sha256"] for file in answer["files"]]
    return server.http.get(f"/v1/artifacts/{answer['key']}/copy", params={"sha256": digests})
