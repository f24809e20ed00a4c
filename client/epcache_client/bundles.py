"""`bundle`: the path of a folder whose models are compiled where that can be had."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from epcache_client.local_model import is_path
from epcache_client.model_request import ModelRequest
from epcache_client.problems import Problem
from epcache_client.session_loader import SessionLoader
from epcache_client.starting import Origin, checked_options, open_cache, server_and_token, start, warner

if TYPE_CHECKING:
    _ConcretePath = Path
else:
    _ConcretePath = type(Path())  # before Python 3.12, Path itself cannot be subclassed


class _FolderPath(_ConcretePath):
    epcache: Origin


def bundle(
    model: str | os.PathLike[str],
    server: str | None = None,
    target: str | None = None,
    dims: Mapping[str, int] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    *,
    token: str | None = None,
    strict: bool = False,
    wait: bool = True,
    refresh: bool = False,
    timeout: float | None = 120,
    max_cache_bytes: int = 10 << 30,
    **options: Any,
) -> Path:
    """Return the path of a ready folder for `model`, which is a folder or the `NAME:TAG` of one on the server.

    The arguments are those of `session`, and so are the cache and the fallback: if no bundle can be had, the source
    folder's path is returned and the reason is logged. `options` are those of a build and its proof, and `include`,
    `exclude`, `omit`, `keep_failed` and `share_weights`. The path's `epcache` attribute says where it came from.
    Do not write into the folder.

    Raises `Problem` if there is no folder to return, if `options` are not valid, or with `strict` in place of a
    fallback. Raises TypeError for an unknown keyword.
    """
    cache = open_cache(cache_dir, max_cache_bytes)
    given = options | ({"dims": dims} if dims else {})
    build_options = checked_options("bundle", given, {}, cache) if given else {}
    if is_local := is_path(model) or Path(model).is_dir():
        model = Path(model).absolute()
        if not model.is_dir():
            raise Problem("not_found", f"{model} {'is not a folder' if model.exists() else 'does not exist'}.")
    request = ModelRequest(str(model), is_local, *server_and_token(server, token), target, build_options, True)
    loader = SessionLoader(request, cache, warner(request, cache), strict=strict, refresh=refresh, timeout=timeout)
    folder, origin = start(loader, lambda: loader.folder_from_bundle(wait=wait), loader.folder_from_source, wait=wait)
    ready = _FolderPath(folder)
    ready.epcache = origin
    return ready
