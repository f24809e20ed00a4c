"""`session`: an InferenceSession that starts from a compiled model where it can."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from epcache_client.builtin_targets import run_time_part
from epcache_client.local_model import is_path, require_file
from epcache_client.model_request import ModelRequest
from epcache_client.session_loader import SessionLoader
from epcache_client.starting import checked_options, open_cache, server_and_token, start, warner, without_none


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

    With no server, the provider compiles the source once into the local cache, and the result is checked against the
    CPU provider. So it is if a server gives no artifact within `timeout` seconds, and then the reason is logged.
    Without `wait`, a miss opens the source at once. With `refresh`, the server is asked before the local cache is used.
    `configure` gets each `SessionOptions` that is tried. `more` are the other options of a build and its proof, such as
    `ranges`, `fix`, `cpu` and `require`. The session's `epcache` attribute says where it came from, and what
    was shown of it.

    Raises `Problem` if there is nothing to open, if `more` is not valid, or with `strict` if there is no server's
    artifact. Raises TypeError for an unknown keyword.
    """
    cache = open_cache(cache_dir, max_cache_bytes)
    options = options or {}
    run_time = run_time_part(options)
    named = {
        "dims": {name: int(size) for name, size in (dims or {}).items()} or None,
        "shapes": {name: list(map(int, shape)) for name, shape in (shapes or {}).items()} or None,
        "options": {name: value for name, value in options.items() if name not in run_time} or None,
        "precision": precision,
        "verify": verify,
        "tolerance": tolerance,
    }
    build_options = without_none(named)
    if more:
        build_options |= checked_options("session", more, build_options, cache)
    if is_local := is_path(model):
        model = Path(model).absolute()
        require_file(model)
    request = ModelRequest(str(model), is_local, *server_and_token(server, token), target, build_options)
    loader = SessionLoader(
        request,
        cache,
        warner(request, cache),
        strict=strict,
        refresh=refresh,
        timeout=timeout,
        run_time_options=run_time,
    )
    configuration = loader.runtime.configuration(configure)
    opened, origin = start(
        loader,
        lambda: loader.from_artifact(configuration, wait=wait),
        lambda cause: loader.from_source(configuration, cause, wait=wait),
        wait=wait,
    )
    opened.epcache = origin
    return opened
