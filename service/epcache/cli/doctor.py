"""`epcache doctor`: try the database, the store, each target and the sandbox for real."""

import contextlib
import functools
import os
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ep_context.compile.backends import vendor_for
from ep_context.compile.graph.tiny_model import tiny_model
from epcache.cli.parameters import AnyClient, Place
from epcache.config.sandbox import describe_sandbox, why_unconfined
from epcache.config.settings import Settings
from epcache.store.blobs.blob_store import Blobs
from epcache.store.store import make_data_dir, open_blobs, open_database
from epcache_base.files import sha256_of_chunks
from epcache_base.problems import Problem
from epcache_client.protocol.builds import BatchRequest, Build
from epcache_client.protocol.listings import TargetInfo
from epcache_client.protocol.spec import OpenModel
from epcache_client.terminal import Show

_NAMESPACE = "epcache-doctor"


class Finding(OpenModel):
    what: str
    ok: bool
    detail: str
    seconds: float


def examine(settings: Settings, toolchain: str, only: list[str], show: Show) -> Iterator[Finding]:
    """Try the database, the store and the targets (all, or `only` these), in a namespace that is left empty."""
    database = _try("database", lambda: _database(settings), show)
    basics = [database, _try("store", lambda: _store(settings, has_index=database.ok), show)]
    yield from basics
    if not all(finding.ok for finding in basics):
        return
    why_unconfined(settings)  # or each target would fail for this one cause
    no_limits: dict[str, object] = {"max_store_size": None, "namespace_quotas": {}, "max_age_days": None}
    own = settings.model_copy(update={"namespace": _NAMESPACE, **no_limits})
    with Place(own, None).open() as client, tempfile.TemporaryDirectory() as folder:
        found = client.targets(toolchain)
        targets = {each.name: each for each in found.targets if not each.stands_for}
        # A declared target that is unavailable is a fault; a built-in one is just absent.
        for name in only or [*targets, *(each for each in settings.targets if each not in targets)]:
            info = targets.get(found.aliases.get(name, name))
            yield _try(name, functools.partial(_compile, client, name, info, toolchain, Path(folder)), show)
    yield _try("sandbox", lambda: describe_sandbox(settings), show)


def _try(what: str, check: Callable[[], str], show: Show) -> Finding:
    show(what)
    started = time.monotonic()
    try:
        ok, detail = True, check()
    except (Problem, OSError) as error:
        ok, detail = False, str(error)
    return Finding(what=what, ok=ok, detail=detail, seconds=round(time.monotonic() - started, 2))


def _database(settings: Settings) -> str:
    with contextlib.closing(open_database(settings)) as database, database.write() as connection:
        version = ".".join(map(str, connection.dialect.server_version_info or ()))
        return f"{connection.dialect.name} {version} takes writes"


def _store(settings: Settings, *, has_index: bool) -> str:
    make_data_dir(settings.data_dir)
    with contextlib.closing(open_database(settings)) if has_index else contextlib.nullcontext() as database:
        return _write_read_and_delete(open_blobs(settings, database), settings)


def _write_read_and_delete(blobs: Blobs, settings: Settings) -> str:
    data = os.urandom(1000)
    digest, file = sha256_of_chunks([data]), settings.data_dir / f"doctor-{secrets.token_hex(4)}"
    try:
        file.write_bytes(data)
        blobs.put(_NAMESPACE, digest, file)
    finally:
        file.unlink(missing_ok=True)
    with contextlib.closing(blobs.open(_NAMESPACE, digest)) as reader:
        found = b"".join(reader.chunks(0, len(data)))
    blobs.delete(_NAMESPACE, digest)
    if found != data or blobs.stat(_NAMESPACE, digest):
        raise Problem("unavailable", "The store gave back other bytes, or did not delete them.")
    return f"{settings.store_url or settings.data_dir} writes, reads and deletes"


def _compile(client: AnyClient, name: str, info: TargetInfo | None, toolchain: str, folder: Path) -> str:
    data = tiny_model(quantised=info is not None and vendor_for(info.provider).may_lack_floats)
    file = folder / "tiny.onnx"
    file.write_bytes(data)
    build = Build(model=sha256_of_chunks([data]), target=name, toolchain=toolchain)
    (result,) = client.build(BatchRequest(builds=[build]), {build.model: file})
    client.delete(result.key)
    proof = result.report.proof
    return f"compiles; proven: {proof.verified}" + (f", by {proof.by}" if proof.by else f" ({proof.reason})")
