"""Quantise a source once for all its targets and sizes, and put the result in the source's place in a job's folder.

An artifact keeps its quantised files, and the key of the quantisation leads to it. Until there is one, the task that
made the files holds them, and a note that is held for an hour tells other tasks where they are.
"""

import json
from typing import cast

from sqlalchemy import select

from ep_context.compile.messages import (
    QUANTISED_MODEL,
    AdoptRequest,
    Identified,
    PrepareRequest,
    Quantised,
    QuantisedFiles,
    QuantiseRequest,
    QuantiseResult,
)
from epcache.build.prepared_model import PreparedModel
from epcache.domain.preparations import preparation_of
from epcache.domain.quantisation import quantisation_key, without_sizes
from epcache.steps.child import Steps
from epcache.store.index import holds, schema
from epcache.store.namespace.artifacts import DamagedError
from epcache.store.namespace.cache import Cache, missing_uploads
from epcache_base.files import sha256_of
from epcache_client.protocol.manifest import Manifest

_NOTE_SECONDS = 3600


class Quantisations:
    def __init__(self, cache: Cache, steps: Steps, share_of_budget: float) -> None:
        """Have each search aim at that share of `max_error`."""
        self.keys: dict[str, str] = {}
        """For each quantisation that was looked for, the key of an artifact that is built from it."""
        self._cache = cache
        self._steps = steps
        self._share = share_of_budget

    def apply(self, model: PreparedModel, key: str, stored: Manifest | None) -> None:
        """Replace the prepared float model by its quantised form: that of the `stored` artifact, if there is one."""
        build, steps = model.plan.build, self._steps
        if not build.quantize or "quantised" in model.prepared:
            return
        if lost := [each for each in build.calibration.values() if not model.fetch([each], self._cache.files)]:
            raise missing_uploads(sorted(lost))
        found = self._fetched(model, _files_of(stored))
        if not found:
            own_key = quantisation_key(build, model.prepared["identity"], steps.toolchain.name, self._share)
            self.keys[own_key], lock = key, f"quantise:{self._cache.namespace}:{own_key}"
            with self._cache.store.locks.hold(lock, lambda: steps.progress.wait_for(lock)):
                found = self._earlier(model, own_key) or self._quantise(model, own_key)
        graph, *weights = found["files"]
        request: AdoptRequest = {
            **self._request(model),
            "calibration": build.calibration,
            "quantised": {"model": graph["sha256"], "files": {each["name"]: each["sha256"] for each in weights}},
            "cpu": found["cpu"],
        }
        within = steps.within_phase()
        prepared: Identified = within.run("adopt", request)
        model.phases += [each.model_copy(update={"name": "prepare"}) for each in within.phases]
        model.prepared = {
            **model.prepared,
            "sizes": prepared["sizes"],
            "largest_weight": prepared["largest_weight"],
            "arithmetic": prepared["arithmetic"],
            "cpu": prepared["cpu"],
            "changes": model.prepared["changes"] | {"nodes_after": prepared["changes"]["nodes_after"]},
            "quantised": found,
        }

    def _request(self, model: PreparedModel) -> PrepareRequest:
        settings = self._steps.settings
        return {
            **preparation_of(without_sizes(model.plan.build)),
            "folder": str(model.folder),
            "static_shapes": False,
            "max_graph_bytes": settings.max_graph_size,
            "max_tensor_bytes": settings.max_tensor_size,
        }

    def _earlier(self, model: PreparedModel, key: str) -> QuantisedFiles | None:
        """Return what another build has made. A forced one takes only what its own task has."""
        cache, rows = self._cache, schema.holds
        if model.plan.build.force and not (self._steps.folder / key).exists():
            return None
        held = select(rows.c.digest).filter_by(namespace=cache.namespace, owner=_owner(key))
        with cache.store.database.read() as connection:
            latest = held.where(holds.in_force(cache.store.database.now())).order_by(rows.c.expires_at.desc())
            note = connection.scalar(latest.limit(1))
        found = None
        if note and model.fetch([note], cache.files):
            found = self._fetched(model, json.loads((model.folder / note).read_bytes()))
        try:
            found = found or self._fetched(model, _files_of(cache.artifacts.by_request(key)))
        except DamagedError:
            return None
        if found:
            self._steps.log("Another build has quantised the model.")
        return found

    def _fetched(self, model: PreparedModel, found: QuantisedFiles | None) -> QuantisedFiles | None:
        """Return `found` if its files are now held, and in the model's folder."""
        digests = [each["sha256"] for each in found["files"]] if found else []
        if digests:
            self._cache.store.hold(self._cache.namespace, self._steps.folder.name, digests)
        return found if model.fetch(digests, self._cache.files) else None

    def _quantise(self, model: PreparedModel, key: str) -> QuantisedFiles:
        build, steps, files = model.plan.build, self._steps, self._cache.files
        request: QuantiseRequest = {
            **self._request(model),
            "calibration": build.calibration,
            "max_error": build.error_budget,
            "aim": self._share * build.error_budget,
        }
        quantised: QuantiseResult = steps.run("quantize", request)
        model.phases.append(steps.phases[-1])
        made = model.made_files([QUANTISED_MODEL, *filter(None, [quantised["weights_file"]])])
        found: QuantisedFiles = {**cast(Quantised, quantised), "files": made}
        (note := steps.folder / "note.json").write_text(json.dumps(found))
        noted = sha256_of(note)
        paths = {each["sha256"]: model.folder / each["name"] for each in found["files"]} | {noted: note}
        steps.progress.persist(lambda: files.put(steps.folder.name, paths))
        steps.progress.persist(lambda: files.hold_for(_owner(key), noted, _NOTE_SECONDS))
        (steps.folder / key).touch()
        if not self._fetched(model, found):
            raise missing_uploads([build.model])
        return found


def _owner(key: str) -> str:
    return f"{holds.TASK}quantised:{key}"  # as a task's, it counts against no quota


def _files_of(manifest: Manifest | None) -> QuantisedFiles | None:
    if not (manifest and manifest.report.quantisation):
        return None
    fields = manifest.report.quantisation.model_dump(include=set(Quantised.__annotations__))
    return cast(QuantisedFiles, fields | {"files": [each.model_dump() for each in manifest.quantised]})
