"""Repeat the answer to a hit that has just been worked out. A fleet's machines ask the same things at the same time."""

import asyncio
import hashlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fastapi.concurrency import run_in_threadpool

from epcache.api.access import Caller
from epcache.domain.targets import Targets
from epcache.store.blobs.blob_store import Blobs, Stat
from epcache.store.index.database import Database
from epcache.store.index.usage import Amounts
from epcache.store.namespace.releases import Alias

CHECK_SECONDS = 2
"""How late a hit may notice a damaged blob or an expired token, which the index's revision does not show."""
REPEAT_SECONDS = 10
"""The same for another toolchain or agent."""
_MAX_BYTES = 16 << 20
_MAX_CALLERS = 10_000
_MAX_VIEWS = 1000


class RecentCaller(NamedTuple):
    caller: Caller
    checked_at: float


class NamespaceView(NamedTuple):
    """What is needed to tell which machines get the same answer."""

    targets: Targets
    rollouts: Mapping[str, Alias]
    """By `NAME:ALIAS`."""


@dataclass
class RecentHit:
    body: bytes
    key: str
    amounts: Amounts
    blobs: Mapping[str, Stat]
    checked_at: float = 0

    def is_intact(self, blobs: Blobs, namespace: str) -> bool:
        """Return whether each blob that the answer needs is as it was. Raises `Outage`."""
        return all(blobs.stat(namespace, digest) == stat for digest, stat in self.blobs.items())


@dataclass
class RecentHits:
    """What was worked out at one revision of the index. It is dropped whole, when that changes or its time is up."""

    revision: float
    ends_at: float
    callers: dict[bytes, RecentCaller] = field(default_factory=dict)
    hits: dict[bytes, RecentHit] = field(default_factory=dict)
    views: dict[object, NamespaceView] = field(default_factory=dict)
    _size: int = 0

    def keep_view(self, key: object, view: NamespaceView) -> None:
        """Remember a view, if there is room."""
        if len(self.views) < _MAX_VIEWS:
            self.views[key] = view

    def keep_caller(self, key: bytes, caller: RecentCaller) -> None:
        """Remember whom some credentials stand for, if there is room."""
        if key in self.callers or len(self.callers) < _MAX_CALLERS:
            self.callers[key] = caller

    def keep_hit(self, key: bytes, hit: RecentHit) -> None:
        """Remember the answer to a request, if there is room."""
        if key not in self.hits and self._size + len(hit.body) <= _MAX_BYTES:
            self.hits[key] = hit
            self._size += len(hit.body)


def key_of(parts: Sequence[object], body: bytes = b"") -> bytes:
    """Return a short key for a request's parts, which keeps no token in memory."""
    return hashlib.sha256(repr(parts).encode() + body).digest()


class HitMemory:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._recent = RecentHits(0, 0)
        self._reading = asyncio.Lock()
        self._next_read: asyncio.Task[RecentHits] | None = None

    async def current(self) -> RecentHits:
        """Return the hits that still hold. Requests share a query, but never one that began before they arrived."""
        if self._next_read is None:
            self._next_read = asyncio.create_task(self._read())
        return await asyncio.shield(self._next_read)

    async def _read(self) -> RecentHits:
        async with self._reading:
            self._next_read = None
            revision = await run_in_threadpool(self._database.revision)
            if revision != self._recent.revision or time.monotonic() >= self._recent.ends_at:
                self._recent = RecentHits(revision, time.monotonic() + REPEAT_SECONDS)
            return self._recent
