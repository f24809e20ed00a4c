"""`session` and `bundle`: a session or a folder that starts from compiled models where it can."""

import contextlib
import functools
import json
import os
import stat
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from epcache_base.problems import Problem, listing
from epcache_client.local.cache import LocalCache
from epcache_client.local.input_files import Places, input_places, listed_places, require_place, rooted
from epcache_client.local.model import is_path, require_file
from epcache_client.protocol.input_data import check_quantising, require_own_calibration
from epcache_client.protocol.layout import INDEX_FILE
from epcache_client.sessions.artifact_loader import Warn
from epcache_client.sessions.loader import SessionLoader
from epcache_client.sessions.origin import Origin
from epcache_client.sessions.records import PendingWarnings
from epcache_client.sessions.request import ModelRequest
from epcache_client.sessions.runtime import Runtime
from epcache_client.sessions.server_copies import Patience
from epcache_client.terminal import plain
from epcache_client.vendors import run_time_part

_PRIVATE = 0o700
_logged: set[tuple[str, str, bool]] = set()
if TYPE_CHECKING:
    from epcache_client.sessions.package_loader import PackageLoader

    _ConcretePath = Path
else:
    _ConcretePath = type(Path())  # before Python 3.12, Path itself cannot be subclassed


class _FolderPath(_ConcretePath):
    epcache: Origin


class _CheckedOptions(NamedTuple):
    values: dict[str, Any]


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
    calibration: Places = None,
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
    was shown of it. With `buckets`, such as `{"sequence_length": [32, 64]}`, the result is used in the same way, and
    pads each input to the smallest graph that takes it.

    A folder from `epcache export` or `pull` needs no server: the variant that suits this machine is opened.

    With `quantize` among them, a path needs `calibration`: an .npz, a folder, a tar or a zip, or a list of those. Only
    a server can quantise, so any other start opens the float source, and its `epcache.problem` says so.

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
    build_options = _without_none(named)
    if more:
        build_options |= _checked_options("session", more, build_options, cache)
    # A model is often saved in a folder of its name. With a server, that word still means the server's.
    may_be_folder = is_path(model) or not server_and_token(server, token)[0]
    package = may_be_folder and _package_loader(model, cache, target, build_options, run_time, strict, is_folder=False)
    if package:
        opened, origin = package.session(configure, build_options.get("tolerance", 0))
        opened.epcache = origin
        return opened
    if is_local := is_path(model):
        model = Path(model).absolute()
        require_file(model)
    request = ModelRequest(str(model), is_local, *server_and_token(server, token), target, build_options)
    request = _with_calibration(request, calibration)
    loader = SessionLoader(request, cache, _warner(request, cache), Patience(strict, wait, refresh, timeout), run_time)
    opened, origin = loader.session(loader.runtime.configuration(configure))
    opened.epcache = origin
    return opened


def bundle(
    model: str | os.PathLike[str],
    server: str | None = None,
    target: str | None = None,
    dims: Mapping[str, int] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    *,
    token: str | None = None,
    calibration: Places = None,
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
    For a package from `epcache export`, it is the variant that suits this machine. Do not write into the folder.

    Raises `Problem` if there is no folder to return, if `options` are not valid, or with `strict` in place of a
    fallback. Raises TypeError for an unknown keyword.
    """
    cache = open_cache(cache_dir, max_cache_bytes)
    given = options | ({"dims": dims} if dims else {})
    build_options = _checked_options("bundle", given, {}, cache) if given else {}
    if package := _package_loader(model, cache, target, build_options, {}, strict, is_folder=True):
        return _ready(*package.folder(build_options.get("tolerance", 0)))
    if is_local := is_path(model) or Path(model).is_dir():
        model = Path(model).absolute()
        if not model.is_dir():
            raise Problem("not_found", f"{model} {'is not a folder' if model.exists() else 'does not exist'}.")
    request = ModelRequest(str(model), is_local, *server_and_token(server, token), target, build_options, True)
    request = _with_calibration(request, calibration)
    patience = Patience(strict, wait, refresh, timeout)
    return _ready(*SessionLoader(request, cache, _warner(request, cache), patience).folder())


def open_cache(folder: str | os.PathLike[str] | None, max_bytes: int) -> LocalCache:
    """Return the cache in `folder`, or else in EPCACHE_CACHE_DIR, or else among the user's caches.

    It is private to the user, unless it is a folder that was named and is there already.
    """
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    named = folder or os.environ.get("EPCACHE_CACHE_DIR")
    path = Path(os.path.expanduser(named or Path(base or "~/.cache", "epcache-client"))).absolute()
    with contextlib.suppress(OSError):
        path.mkdir(_PRIVATE, parents=True, exist_ok=True)
        if not named and sys.platform != "win32" and stat.S_IMODE(path.stat().st_mode) & ~_PRIVATE:
            path.chmod(_PRIVATE)
    return LocalCache(path, max_bytes)


def server_and_token(server: str | None, token: str | None) -> tuple[str, str]:
    """Return what was given, or else what the environment has."""
    server = (server or os.environ.get("EPCACHE_SERVER", "")).strip().rstrip("/")
    return server, (os.environ.get("EPCACHE_TOKEN", "") if token is None else token).strip()


def _ready(folder: Path, origin: Origin) -> Path:
    ready = _FolderPath(folder)
    ready.epcache = origin
    return ready


def _package_loader(
    model: str | os.PathLike[str],
    cache: LocalCache,
    target: str | None,
    options: Mapping[str, Any],
    run_time: Mapping[str, str],
    strict: bool,
    *,
    is_folder: bool,
) -> "PackageLoader | None":
    """Return the loader of a folder that is compiled already; None for any other model."""
    if not os.path.isdir(model):  # noqa: PTH112, since a name may be no valid path
        return None
    from epcache_client.sessions.package_loader import PackageLoader
    from epcache_client.sessions.packages import read_package

    if not (package := read_package(Path(model), index_names=INDEX_FILE if is_folder else f"*{INDEX_FILE}")):
        return None
    if package.is_folder not in (None, is_folder):
        found, function = ("a folder of models", "bundle") if package.is_folder else ("one model", "session")
        raise Problem("invalid_request", f"{model} holds {found}. Use epcache_client.{function}().")
    if unusable := options.keys() - {"tolerance"}:
        detail = f"{model} is compiled already, so {listing(sorted(unusable))} cannot apply."
        raise Problem("invalid_request", f"{detail} Give that to `epcache export` instead.")
    warn = functools.partial(_warn, str(model))
    return PackageLoader(package, cache, Runtime(None, run_time), target, warn, strict=strict)


def _with_calibration(request: ModelRequest, calibration: Places) -> ModelRequest:
    """Return the request with its calibration data. Raises for data that is missing, as for a model that is."""
    places = listed_places(calibration)
    if not request.is_path:  # the version's defaults and data are the server's to check
        require_own_calibration(request.model, places)
        return request
    check_quantising(request.options | {"calibration": places})
    for place in input_places(places, of_folder=request.is_folder):
        require_place(place.path)
    absolute = [
        rooted(each, lambda path: Path(path).absolute()) if request.is_folder else str(Path(each).absolute())
        for each in places
    ]
    return request._replace(calibration=absolute)


def _warner(request: ModelRequest, cache: LocalCache) -> Warn:
    """Log what an earlier start's fetch left behind, and return the function that logs this start's problems."""
    warn = functools.partial(_warn, request.model)
    if pending := cache.read(request.key("warnings"), PendingWarnings):
        cache.forget(request.key("warnings"))
        for code, detail in pending.by_code.items():
            warn(code, detail, is_earlier=True)
    return warn


def _checked_options(
    function: Literal["session", "bundle"], more: dict[str, Any], named: dict[str, Any], cache: LocalCache
) -> dict[str, Any]:
    """Validate `more`, and return it in its normal form. That is cached, since importing pydantic is slow."""
    more, named = json.loads(json.dumps([more, named], default=_as_json))
    key = ["options" if function == "session" else "bundle options", more, named]
    if not (record := cache.read(key, _CheckedOptions)):
        from epcache_client.protocol.spec import BuildSpec, BundleOptions, MachineBundleOptions, ProofOptions, validated

        known = {*BuildSpec.model_fields, *ProofOptions.model_fields} - {"toolchain"}
        if (
            unknown := more.keys()
            - known
            - set(BundleOptions.model_fields if function == "bundle" else ["share_weights"])
        ):
            raise TypeError(f"{function}() got an unexpected keyword argument {min(unknown)!r}")
        valid = validated(MachineBundleOptions, named | _without_none(more))
        record = _CheckedOptions(valid.model_dump(mode="json", include=set(more), exclude_defaults=True))
        cache.write(key, record)
    return record.values


def _without_none(values: dict[str, Any]) -> dict[str, Any]:
    """Return the entries that are set."""
    return {name: value for name, value in values.items() if value is not None}


def _as_json(value: Any) -> object:
    """Convert a mapping, another collection or a NumPy value. Raises TypeError for anything else."""
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else sorted(value)


def _warn(model: str, code: str, detail: str, *, is_earlier: bool = False) -> None:
    """Log a problem, once for each model and code. One of an earlier fetch does not silence this start's own."""
    import logging

    if (model, code, is_earlier) not in _logged:
        _logged.add((model, code, is_earlier))
        level = logging.INFO if code == "not_waited_for" else logging.WARNING
        text = plain(f"epcache: {model}: {detail} ({code})").replace("\n", " ")
        logging.getLogger("epcache_client").log(level, "%s", text)
