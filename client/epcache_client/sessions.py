"""`session`: an InferenceSession that starts from a compiled model where it can."""

import contextlib
import functools
import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from epcache_client.local_cache import LocalCache
from epcache_client.local_model import is_path, require_file
from epcache_client.model_request import ModelRequest
from epcache_client.problems import Problem, as_problem
from epcache_client.session_loader import SessionLoader
from epcache_client.terminal import plain

_logged: set[tuple[str, str, bool]] = set()


class Origin(NamedTuple):
    origin: str
    """`cache` or `server` for an artifact; `source` if the provider compiled it here; or `cpu`."""
    key: str | None
    target: str | None
    version: str | None
    problem: Problem | None
    """Why it is not an artifact."""


def session(
    model: str | os.PathLike[str],
    server: str | None = None,
    target: str | None = None,
    dims: Mapping[str, int] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    *,
    token: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    precision: str | None = None,
    options: Mapping[str, str] | None = None,
    verify: str | None = None,
    tolerance: float | None = None,
    strict: bool = False,
    wait: bool = True,
    refresh: bool = False,
    timeout: float | None = 120,
    max_cache_bytes: int = 10 << 30,
    configure: Callable[[Any], object] | None = None,
    **more: Any,
) -> Any:
    """Open `model`, a path or a `NAME:TAG` on the server, as an `onnxruntime.InferenceSession`.

    If no artifact can be had within `timeout` seconds, or at once without `wait`, the source is opened instead and
    the reason is logged. With `refresh`, the server is asked before the local cache is used, and not after.
    `configure` gets each `SessionOptions` that is tried. `more` are the other options of a build and its proof, such as
    `cpu`, `require` and `memory_budget`. The session's `epcache` attribute says where it came from.

    Raises `Problem` if there is nothing to open, if `more` is not valid, or with `strict` in place of a fallback.
    Raises TypeError for an unknown keyword.
    """
    folder = Path(os.path.expanduser(cache_dir or os.environ.get("EPCACHE_CACHE_DIR") or _user_cache())).absolute()
    cache = LocalCache(folder, max_cache_bytes)
    named = {
        "dims": {name: int(size) for name, size in (dims or {}).items()} or None,
        "shapes": {name: list(map(int, shape)) for name, shape in (shapes or {}).items()} or None,
        "options": dict(options or {}) or None,
        "precision": precision,
        "verify": verify,
        "tolerance": tolerance,
    }
    build_options = _without_none(named)
    if more:
        build_options |= _checked(more, build_options, cache)
    if strict and not wait:
        raise Problem("invalid_request", "strict=True never opens the source, so it has to wait.")
    if is_local := is_path(model):
        model = Path(model).absolute()
        require_file(model)
    server = (server or os.environ.get("EPCACHE_SERVER", "")).strip().rstrip("/")
    token = (os.environ.get("EPCACHE_TOKEN", "") if token is None else token).strip()
    request = ModelRequest(str(model), is_local, server, token, target, build_options)
    warn = functools.partial(_warn, request.model)
    for code, detail in cache.take(request.key("warnings")).items():
        warn(code, detail, is_earlier=True)

    loader = SessionLoader(request, cache, warn, strict=strict, refresh=refresh, timeout=timeout)
    problem = None
    try:
        opened, record = loader.from_artifact(configure, wait=wait)
    except Exception as error:
        if strict and isinstance(error, Problem):
            raise
        problem = as_problem(error)
        if strict:
            raise problem from error
        warn(problem.code, f"It is opened from its source. {problem.detail}")
        try:
            opened, record = loader.from_source(configure, problem)
        except OSError as failure:
            raise as_problem(failure) from failure
    with contextlib.suppress(OSError, RuntimeError):  # no process or thread can be started, but the session is good
        loader.recheck_in_background()
    opened.epcache = Origin(record["origin"], record.get("key"), record.get("target"), record.get("version"), problem)
    return opened


def _checked(more: dict[str, Any], named: dict[str, Any], cache: LocalCache) -> dict[str, Any]:
    """Validate `more`, and return it in its normal form. That is cached, since importing pydantic is slow."""
    more, named = json.loads(json.dumps([more, named], default=_as_json))
    key = ["options", more, named]
    record = cache.read(key)
    if "values" not in record:
        from epcache_client.spec import BuildSpec, MachineOptions, ProofOptions, validated

        known = {*BuildSpec.model_fields, *ProofOptions.model_fields} - {"toolchain"}
        if unknown := more.keys() - known:
            raise TypeError(f"session() got an unexpected keyword argument {min(unknown)!r}")
        valid = validated(MachineOptions, named | _without_none(more))
        record = {"values": valid.model_dump(mode="json", include=set(more), exclude_defaults=True)}
        cache.write(key, record)
    return dict(record["values"])


def _as_json(value: Any) -> object:
    """Convert a mapping, another collection or a NumPy value. Raises TypeError for anything else."""
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else sorted(value)


def _without_none(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _user_cache() -> Path:
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(base or "~/.cache", "epcache-client")


def _warn(model: str, code: str, detail: str, *, is_earlier: bool = False) -> None:
    """Log a problem, once for each model and code. One of an earlier fetch does not silence this start's own."""
    import logging

    if (model, code, is_earlier) not in _logged:
        _logged.add((model, code, is_earlier))
        level = logging.INFO if code == "not_waited_for" else logging.WARNING
        text = plain(f"epcache: {model}: {detail} ({code})").replace("\n", " ")
        logging.getLogger("epcache_client").log(level, "%s", text)
