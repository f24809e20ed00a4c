"""`session`: an InferenceSession that starts from a compiled model where it can."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from epcache_client.local_cache import LocalCache
from epcache_client.local_model import is_path, require_file
from epcache_client.problems import Problem, as_problem
from epcache_client.start import Request, SessionLoader
from epcache_client.terminal import plain

_said: set[tuple[str, str]] = set()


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
    cpu: Sequence[str] | None = None,
    require: str | None = None,
    strict: bool = False,
    wait: bool = True,
    refresh: bool = False,
    timeout: float | None = 120,
    max_cache_bytes: int = 10 << 30,
    configure: Callable[[Any], object] | None = None,
) -> Any:
    """Open `model`, a path or a `NAME:TAG` on the server, as an `onnxruntime.InferenceSession`.

    If no artifact can be had within `timeout` seconds, or at once without `wait`, the source is opened instead and
    the reason is logged. `strict` raises that `Problem`. With `refresh`, the server is asked before the local cache
    is used, and not after. `cpu` names operator types and nodes that stay on the CPU, and `require` the least proof
    that will do. `configure` gets each `SessionOptions` that is tried. The session's `epcache` attribute says where it
    came from.
    """
    if strict and not wait:
        raise Problem("invalid_request", "strict=True never opens the source, so it has to wait.")
    if (verify, require) == ("load", "outputs"):
        raise Problem("invalid_request", "require='outputs' cannot be met with verify='load'. Drop one.")
    if is_path(model):
        require_file(model := Path(model).absolute())
    choices = {
        "dims": {name: int(size) for name, size in (dims or {}).items()} or None,
        "shapes": {name: list(map(int, shape)) for name, shape in (shapes or {}).items()} or None,
        "options": dict(options or {}) or None,
        "cpu": sorted({cpu} if isinstance(cpu, str) else set(cpu or ())) or None,
        **{"precision": precision, "verify": verify, "require": require, "tolerance": tolerance},  # noqa: PIE800
    }
    request = Request(
        model=model if isinstance(model, Path) else str(model),
        server=(server or os.environ.get("EPCACHE_SERVER", "")).strip().rstrip("/"),
        token=(os.environ.get("EPCACHE_TOKEN", "") if token is None else token).strip(),
        target=target,
        choices={name: value for name, value in choices.items() if value is not None},
        strict=strict,
        wait=wait,
        refresh=refresh,
        timeout=timeout,
    )
    folder = Path(os.path.expanduser(cache_dir or os.environ.get("EPCACHE_CACHE_DIR") or _user_cache())).absolute()
    start, problem = (
        SessionLoader(request, LocalCache(folder, max_cache_bytes), lambda each: _warn(str(model), each)),
        None,
    )
    try:
        opened, note = start.from_artifact(configure)
    except Exception as error:
        if strict and isinstance(error, Problem):
            raise
        problem = as_problem(error)
        if strict:
            raise problem from error
        _warn(str(model), Problem(problem.code, f"It is opened from its source. {problem.detail}"))
        try:
            opened, note = start.from_source(configure, problem)
        except OSError as failure:
            raise as_problem(failure) from failure
    start.recheck_in_background()
    opened.epcache = Origin(note["origin"], note.get("key"), note.get("target"), note.get("version"), problem)
    return opened


def _user_cache() -> Path:
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(base or "~/.cache", "epcache-client")


def _warn(model: str, problem: Problem) -> None:
    """Once for each model and kind of problem."""
    import logging

    if (model, problem.code) not in _said:
        _said.add((model, problem.code))
        level = logging.INFO if problem.code == "not_waited_for" else logging.WARNING
        text = plain(f"epcache: {model}: {problem.detail} ({problem.code})").replace("\n", " ")
        logging.getLogger("epcache_client").log(level, "%s", text)
