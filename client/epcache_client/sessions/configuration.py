"""Session options as the application's `configure` sets them, and what of that changes a compiled model."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

Configure = Callable[[Any], object]

_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_FATAL_ONLY = 4
_THREAD_ENTRIES = ("session.intra_op", "session.inter_op")
_OWN_CONTEXT_ENTRIES = ("ep.context_enable", "ep.share_ep_contexts")
_KEYED_METHODS = (
    "add_free_dimension_override_by_denotation",
    "add_free_dimension_override_by_name",
    "register_custom_ops_library",
)
# Their arguments are weights in memory or other providers, for which no key can stand.
_UNKEYED_METHODS = (
    "add_external_initializers",
    "add_external_initializers_from_files_in_memory",
    "add_initializer",
    "add_provider",
    "add_provider_for_devices",
    "set_provider_selection_policy",
    "set_provider_selection_policy_delegate",
)


class Effects(NamedTuple):
    """What `configure` does to the model."""

    weights_folder: str
    """The absolute path of the folder of external initializers; empty if they are beside the model."""
    key: list[object]
    """The rest of it, for the key of a local compile."""
    obstacle: str | None
    """The setting, if any, with which a local compile cannot be cached."""


class Configuration:
    """It holds `configure`, which may lead to the session, so nothing that outlives a start may hold it."""

    def __init__(self, options_type: Any, configure: Configure | None) -> None:
        self.configure = configure
        self._options_type = options_type
        self._effects: Effects | None = None
        self._unused: Any = None

    @property
    def has_worked(self) -> bool:
        """Whether `effects` was called, and `configure` did not raise in it."""
        return self._effects is not None

    def effects(self) -> Effects:
        """Return what `configure` does. The options that show it are the next to be used, which saves a call."""
        if self._effects is None:
            self._unused = self._configured()
            self._effects = _effects_of(self._unused)
        return self._effects

    def for_artifact(self) -> Any:
        """Return new options for a compiled model, whose files are beside it whatever folder the source's are in."""
        options, self._unused = self._unused, None
        return self._configured() if options is None else options

    def for_source(self, dims: Mapping[str, int]) -> Any:
        """Return new options for the source, with `dims` fixed."""
        options = self.for_artifact()
        if folder := options.entries.get(_WEIGHTS_FOLDER):
            self._options_type.add_session_config_entry(options, _WEIGHTS_FOLDER, folder)
        for name, size in dims.items():
            options.add_free_dimension_override_by_name(name, size)
        return options

    def _configured(self) -> Any:
        options = _recording(self._options_type)()
        if self.configure:
            self.configure(options)
        return options


def weights_folder_of(options: Any) -> str:
    """Return the folder of external initializers that `configure` has named in these options; empty if none."""
    return str(options.entries.get(_WEIGHTS_FOLDER, ""))


def for_model_in_memory(options: Any, like: Path) -> Any:
    """Have `options` look for a model's blobs and weights beside the file `like`."""
    options.add_session_config_entry("ep.context_file_path", str(like))
    super(type(options), options).add_session_config_entry(_WEIGHTS_FOLDER, str(like.parent))
    return options


def quiet(options: Any) -> Any:
    """Keep a session that the application never sees out of its log and its profiles."""
    options.log_severity_level, options.enable_profiling = _FATAL_ONLY, False
    return options


def _effects_of(options: Any) -> Effects:
    entries = {key: value for key, value in options.entries.items() if not key.startswith(_THREAD_ENTRIES)}
    folder = entries.pop(_WEIGHTS_FOLDER, "")
    obstacles = [name for name, _ in options.calls if name in _UNKEYED_METHODS]
    obstacles += [key for key in _OWN_CONTEXT_ENTRIES if entries.get(key) == "1"]
    obstacles += ["optimized_model_filepath"] if options.optimized_model_filepath else []
    key = [entries, sorted(options.calls), int(options.graph_optimization_level) > 0]
    return Effects(folder and str(Path(folder).absolute()), key, next(iter(obstacles), None))


@functools.cache
def _recording(base: Any) -> Any:
    """Return a subclass of `SessionOptions` that lists what is set, since ONNX Runtime cannot be asked."""

    class SessionOptions(base):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.entries: dict[str, str] = {}
            self.calls: list[tuple[str, str]] = []

        def add_session_config_entry(self, key: str, value: str) -> None:
            self.entries[key] = value
            if key != _WEIGHTS_FOLDER:  # only a source gets it, and an entry cannot be taken back
                super().add_session_config_entry(key, value)

        def get_session_config_entry(self, key: str) -> str:
            return self.entries[key] if key in self.entries else str(super().get_session_config_entry(key))

    def recorded(name: str) -> Callable[..., object]:
        def method(options: Any, *arguments: object, **keywords: object) -> object:
            options.calls.append((name, repr((arguments, keywords)) if name in _KEYED_METHODS else ""))
            return getattr(base, name)(options, *arguments, **keywords)

        return method

    for name in (*_KEYED_METHODS, *_UNKEYED_METHODS):
        if hasattr(base, name):
            setattr(SessionOptions, name, recorded(name))
    return SessionOptions
