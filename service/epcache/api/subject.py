"""Which models a request is about, so that any refusal of it can say what is known against them."""

import contextlib
from collections.abc import Callable

from pydantic import BaseModel, ValidationError

from epcache.store.namespace.cache import Cache
from epcache_base.problems import Problem
from epcache_client.protocol.builds import BatchRequest, Digest
from epcache_client.protocol.bundles import BundleRequest
from epcache_client.protocol.models import ResolveRequest


class _Sources(BaseModel):
    """What can be read of a request that is not valid, as a newer client's may not be."""

    model: str | None = None
    files: dict[str, Digest] = {}
    folder: dict[str, Digest] = {}
    builds: list["_Sources"] = []


class Subject:
    """A route says what it is asked for as soon as it knows. Nothing is looked up unless the request is refused."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._digests: Callable[[], set[str]] = set

    def is_request(self, request: BatchRequest | BundleRequest | ResolveRequest) -> None:
        """Note the request."""
        self._digests = lambda: self._cache.digests_of(request)

    def is_model(self, digest: str) -> None:
        """Note the digest of a model that has not been received."""
        self._digests = lambda: {digest}

    def is_bundle(self, key: str) -> None:
        """Note the key of a stored bundle."""
        self._digests = lambda: set(found.layout.folder.values() if (found := self._cache.bundles.get(key)) else ())

    def is_invalid(self, body: object) -> None:
        """Note a JSON body that is not a valid request."""
        with contextlib.suppress(ValidationError):
            whole = _Sources.model_validate(body)
            requests = [ResolveRequest.model_construct(**dict(each)) for each in (whole, *whole.builds)]
            self._digests = lambda: set[str]().union(*map(self._cache.digests_of, requests))

    def add_faults(self, problem: Problem) -> None:
        """Give the request's refusal its `faults`."""
        with contextlib.suppress(Problem):
            self._cache.faults.add_to(problem, self._digests())
