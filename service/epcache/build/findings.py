"""The build loop's findings in the store. A write waits out an outage, since it may have taken a compile to learn.

The kinds of node that a vendor has passed are only a cache on each worker's disk. Each is named by a digest of the
node, its constants and all its inputs, so it stands for nothing but that very trial.
"""

import contextlib
import shutil
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from typing_extensions import override

from ep_context.compile.messages import Route
from epcache.build.interfaces import Findings, Known, Samples
from epcache.build.prepared_model import PreparedModel
from epcache.domain.agents import Crew
from epcache.domain.keys import PIPELINE_VERSION
from epcache.steps.child import Steps
from epcache.store.index.disproof_record import NodeFault
from epcache.store.namespace.cache import Cache
from epcache_base.digests import digest_of
from epcache_client.protocol.manifest import Actor, Disproof
from epcache_client.protocol.reports import Repair

_MAX_VERDICT_BYTES = 4 << 20


class StoredFindings(Findings):
    def __init__(self, cache: Cache, key: str, model: PreparedModel, steps: Steps) -> None:
        self._cache = cache
        self._disproofs = cache.disproofs
        self._key = key
        self._model = model
        self._folder = steps.folder
        self._persist = steps.progress.persist

    @override
    def read(self) -> Known:
        found = self._disproofs.get(self._key)
        samples = [each for each in found.samples if self._model.fetch(each.values(), self._cache.files)]
        is_doubted = bool(found.disproofs or found.samples)
        return Known(found.disproofs, found.repairs, samples, is_doubted, found.awaits_device)

    @override
    def stamp(self) -> tuple[datetime, Actor | None]:
        return datetime.fromtimestamp(self._cache.store.database.now(), UTC), self._cache.actor

    @override
    def has_sound_copies(self) -> bool:
        return self._disproofs.has_sound_copies(self._key)

    @override
    def is_pinned(self) -> bool:
        return self._cache.is_pinned(self._key)

    @override
    def disprove(self, disproof: Disproof, samples: Samples, repairs: Sequence[Repair]) -> None:
        self._persist(lambda: self._disproofs.disprove(self._key, disproof, samples, repairs))

    @override
    def note_faults(self, details: Sequence[str], token: str | None) -> None:
        found = [NodeFault(detail=each, token=token) for each in details]
        self._persist(lambda: self._disproofs.note_faults(self._key, found))

    @override
    def keep_samples(self, samples: Samples) -> None:
        self._persist(lambda: self._disproofs.keep_samples(self._key, samples))

    @override
    def save_repairs(self, repairs: list[Repair], answered: list[Samples]) -> None:
        self._persist(lambda: self._disproofs.save_repairs(self._key, repairs, answered))

    @override
    def stop_awaiting_device(self) -> None:
        self._persist(lambda: self._disproofs.stop_awaiting_device(self._key))

    @override
    def sound_kinds(self, route: Route, judges: Crew, *, trusted: bool) -> Path:
        path = self._verdicts(route, judges)
        copy = self._folder / path.name  # a step is confined to that folder
        copy.unlink(missing_ok=True)
        if trusted:
            with contextlib.suppress(FileNotFoundError):
                shutil.copyfile(path, copy)
        return copy

    @override
    def add_sound_kinds(self, route: Route, judges: Crew, kinds: Sequence[str]) -> None:
        if not kinds:
            return
        path = self._verdicts(route, judges)
        path.parent.mkdir(exist_ok=True)
        with path.open("ab", buffering=0) as file:  # in one write, since other jobs append too
            if file.tell() > _MAX_VERDICT_BYTES:
                file.truncate(0)
            file.write("".join(f"{kind}\n" for kind in kinds).encode())

    def _verdicts(self, route: Route, judges: Crew) -> Path:
        """Return the compiler's file. Each namespace has its own, or compile times would tell what others compile."""
        settings, recipe = self._cache.settings, self._model.plan.recipe
        target = recipe["target"]
        compiler = [target["name"], target["fingerprint"], recipe["precision"], recipe["options"], route]
        # An agent's verdict holds for its own devices, and is trusted no longer than its token.
        agents = [[each.identity.token, each.equipment.toolchain] for each in judges.agents]
        name = digest_of([PIPELINE_VERSION, self._cache.namespace, compiler, settings.emulator, *agents])
        return settings.data_dir / "verdicts" / name
