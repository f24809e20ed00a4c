"""Pass a prepared model on to the other tasks of its job, on whichever worker they run.

It goes into the job's namespace of the store as one archive, before any vendor's code has run in its folder. Each task
unpacks a copy of its own. The name of the archive's hold is its index, so nothing is left once the hold has ended.
"""

import contextlib
import functools
import json
import time
import zipfile
from collections.abc import Collection, Iterator
from importlib import metadata
from pathlib import Path

from sqlalchemy import select

from ep_context.compile.messages import Identified, PrepareRequest
from ep_context.payload import Payload
from epcache.domain.keys import PIPELINE_VERSION
from epcache.domain.preparations import preparation_key
from epcache.steps.child import Steps
from epcache.store.index import holds, schema
from epcache.store.namespace.cache import Cache
from epcache.store.store import Store
from epcache_base.digests import digest_of
from epcache_base.files import sha256_of_chunks
from epcache_client.protocol.builds import Build
from epcache_client.protocol.reports import Phase

_RESULT = "prepared.json"
_MAX_BYTES = 256 << 20
"""Only weights that had to be converted pass this, and to copy those takes as long as to convert them again."""
_HOLD_SECONDS = 6 * 3600
"""For a job whose end nobody saw."""
_RETRY_SECONDS = 0.02


class SharedPreparations:
    def __init__(self, cache: Cache, job: str, repeated: Collection[str]) -> None:
        """`repeated` has the `preparation_key` of each build that is not the job's only one with that key."""
        self._cache = cache
        self._job = job
        self._repeated = repeated

    def prepare(self, build: Build, request: PrepareRequest, steps: Steps) -> Identified:
        """Fill the request's folder and return what the prepare step does, which is run unless another task has."""
        if (key := preparation_key(build)) not in self._repeated:
            return _run(request, steps)
        started, toolchain = time.monotonic(), steps.toolchain.for_steps
        inputs = [key, request["max_graph_bytes"], request["max_tensor_bytes"]]
        for_all = _prefix(self._job) + digest_of([PIPELINE_VERSION, toolchain.packages or _own_versions(), *inputs])
        owners = [for_all, f"{for_all}:{'static' if request['static_shapes'] else 'free'}"]
        with self._turn(for_all, steps):
            archive = self._fetch(owners, steps)
            if not (archive or self._has_been_tried(owners[1], build)):
                given = set(Path(request["folder"]).rglob("*"))
                prepared = _run(request, steps)
                self._offer(owners[not prepared["suits_every_target"]], prepared, Path(request["folder"]), given, steps)
                return prepared
        if not archive:  # it failed or was too large, so no task is to wait for another's try
            return _run(request, steps)
        steps.progress.enter("prepare")
        steps.progress.write("Another build of this job has prepared the model.\n")
        prepared = _unpack(archive, Path(request["folder"]))
        steps.phases.append(Phase(name="prepare", seconds=round(time.monotonic() - started, 3), peak_heap_bytes=0))
        return prepared

    @contextlib.contextmanager
    def _turn(self, name: str, steps: Steps) -> Iterator[None]:
        """Hold the lock, for which the task waits in its slot: that takes no longer than preparing would."""
        started = time.monotonic()
        while True:
            with self._cache.store.locks.attempt(name) as is_held:
                # A stalled worker must not hold up the others for longer than its step may take.
                if is_held or time.monotonic() - started > steps.settings.compile_timeout:
                    yield
                    return
            steps.progress.check()
            time.sleep(min(_RETRY_SECONDS + (time.monotonic() - started) / 20, 1))

    def _has_been_tried(self, owner: str, build: Build) -> bool:
        """Return whether another task has had its turn to prepare this, and mark that one now has."""
        cache, mark = self._cache, f"{owner}:tried"
        with cache.store.database.write() as connection:
            marks = select(schema.holds).filter_by(namespace=cache.namespace, owner=mark)
            if connection.execute(marks).first():
                return True
            holds.hold(connection, cache.namespace, mark, [build.model], cache.store.database.now() + _HOLD_SECONDS)
        return False

    def _fetch(self, owners: list[str], steps: Steps) -> Path | None:
        cache, rows = self._cache, schema.holds
        held = select(rows.c.digest).filter_by(namespace=cache.namespace).where(rows.c.owner.in_(owners))
        with cache.store.database.read() as connection:
            digest = connection.scalar(held.where(holds.in_force(cache.store.database.now())).limit(1))
        archive = steps.folder / "fetched.zip"
        if digest and cache.files.fetch(digest, archive):
            return archive
        archive.unlink(missing_ok=True)
        return None

    def _offer(self, owner: str, prepared: Identified, folder: Path, given: set[Path], steps: Steps) -> None:
        made = [path for path in folder.rglob("*") if path not in given and path.is_file() and not path.is_symlink()]
        if sum(path.stat().st_size for path in made) > _MAX_BYTES:
            return
        archive = steps.folder / "offered.zip"
        with zipfile.ZipFile(archive, "x") as files:
            files.writestr(_RESULT, json.dumps(prepared))
            for path in made:
                files.write(path, path.relative_to(folder))
        digest = sha256_of_chunks(Payload(archive).chunks())
        self._cache.files.put(steps.folder.name, {digest: archive})
        archive.unlink(missing_ok=True)
        self._cache.files.hold_for(owner, digest, _HOLD_SECONDS)


def release_preparations(store: Store, namespace: str, job: str) -> None:
    """Delete what the tasks of a job that has ended left for each other."""
    own = schema.holds.update().filter_by(namespace=namespace).where(schema.holds.c.owner.startswith(_prefix(job)))
    with store.database.write() as connection:
        connection.execute(own.values(expires_at=holds.RELEASED))
    store.collector.collect()


def _prefix(job: str) -> str:
    return f"{holds.TASK}prepared:{job}:"  # as a task's, it counts against no quota


def _run(request: PrepareRequest, steps: Steps) -> Identified:
    prepared: Identified = steps.run("prepare", request)
    return prepared


def _unpack(archive: Path, folder: Path) -> Identified:
    with zipfile.ZipFile(archive) as files:
        prepared: Identified = json.loads(files.read(_RESULT))
        files.extractall(folder, [name for name in files.namelist() if name != _RESULT])
    archive.unlink()
    return prepared


@functools.cache
def _own_versions() -> dict[str, str]:
    """Return the versions that decide what the default toolchain prepares. Workers of one job may differ in them."""
    return {name: metadata.version(name) for name in ("epcache", "onnx", "onnx-ir", "onnxruntime")}
