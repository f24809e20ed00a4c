"""`epcache doctor`: try the database, the store and each target for real."""

import contextlib
import functools
import os
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ep_context import ModelError
from ep_context.compile.backends import vendor_for
from ep_context.files import sha256_of
from epcache.app.backend import CacheBackend, open_backend
from epcache.config.settings import Settings
from epcache.domain.errors import Problem
from epcache.store.store import make_data_dir, open_blobs, open_database
from epcache_client.terminal import Show
from epcache_client.wire import BatchRequest, Build, OpenModel, TargetInfo

_NAMESPACE = "epcache-doctor"


class Finding(OpenModel):
    what: str
    ok: bool
    detail: str
    seconds: float


def examine(settings: Settings, toolchain: str, only: list[str], show: Show) -> Iterator[Finding]:
    """Try the database, the store and the targets (all, or `only` these), in a namespace that is left empty."""
    basics = [_try("database", lambda: _database(settings), show), _try("store", lambda: _store(settings), show)]
    yield from basics
    if not all(finding.ok for finding in basics):
        return
    own = settings.model_copy(update={"namespace": _NAMESPACE, "max_store_size": None, "max_age_days": None})
    with open_backend(own, None, lambda _: None) as backend, tempfile.TemporaryDirectory() as folder:
        found = backend.targets(toolchain)
        targets = {each.name: each for each in found.targets if each.name != vendor_for(each.provider).template}
        # A declared target that is unavailable is a fault; a built-in one is just absent.
        for name in only or [*targets, *(each for each in settings.targets if each not in targets)]:
            info = targets.get(found.aliases.get(name, name))
            yield _try(name, functools.partial(_compile, backend, name, info, toolchain, Path(folder)), show)


def _try(what: str, check: Callable[[], str], show: Show) -> Finding:
    show(what)
    started = time.monotonic()
    try:
        ok, detail = True, check()
    except (Problem, ModelError, OSError) as error:
        ok, detail = False, str(error)
    return Finding(what=what, ok=ok, detail=detail, seconds=round(time.monotonic() - started, 2))


def _database(settings: Settings) -> str:
    with contextlib.closing(open_database(settings)) as database, database.write() as connection:
        version = ".".join(map(str, connection.dialect.server_version_info or ()))
        return f"{connection.dialect.name} {version} takes writes"


def _store(settings: Settings) -> str:
    make_data_dir(settings.data_dir)
    blobs, data = open_blobs(settings), os.urandom(1000)
    digest, file = sha256_of([data]), settings.data_dir / f"doctor-{secrets.token_hex(4)}"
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


def _compile(backend: CacheBackend, name: str, info: TargetInfo | None, toolchain: str, folder: Path) -> str:
    data = _tiny_model(quantised=info is not None and vendor_for(info.provider).may_lack_floats).SerializeToString()
    file = folder / "tiny.onnx"
    file.write_bytes(data)
    build = Build(model=sha256_of([data]), target=name, toolchain=toolchain)
    (result,) = backend.build(BatchRequest(builds=[build]), {build.model: file})
    backend.delete(result.key)
    proof = result.report.proof
    return f"compiles; proven: {proof.verified}" + (f", by {proof.by}" if proof.by else f" ({proof.reason})")


def _tiny_model(quantised: bool) -> onnx.ModelProto:
    levels = np.random.default_rng(0).integers(96, 160, (16, 16), np.uint8)
    constants = {"w": (levels.astype(np.float32) - 128) / 32}
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    if quantised:
        constants = {"levels": levels, "scale": np.array(1 / 32, np.float32), "zero": np.array(128, np.uint8)}
        constants["wide"] = np.array(1 / 8, np.float32)
        nodes = [
            helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["xq"]),
            helper.make_node("DequantizeLinear", ["xq", "scale", "zero"], ["xf"]),
            helper.make_node("DequantizeLinear", ["levels", "scale", "zero"], ["w"]),
            helper.make_node("MatMul", ["xf", "w"], ["product"]),
            helper.make_node("QuantizeLinear", ["product", "wide", "zero"], ["yq"]),
            helper.make_node("DequantizeLinear", ["yq", "wide", "zero"], ["y"]),
        ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 16]) for name in "xy")
    weights = [numpy_helper.from_array(values, name) for name, values in constants.items()]
    graph = helper.make_graph(nodes, "tiny", [x], [y], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    model.metadata_props.add(key="run", value=secrets.token_hex(8))  # so that each run has an artifact of its own
    return model
