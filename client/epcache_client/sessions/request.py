"""What an application asks for, and the keys of its records in the local cache. What is stored has these keys."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from epcache_base.problems import Problem
from epcache_client.local.cache import LocalCache
from epcache_client.local.input_files import LocalInputs, input_places
from epcache_client.local.model import LocalModel
from epcache_client.local.stamps import are_unchanged
from epcache_client.protocol.names import is_digest
from epcache_client.sessions.records import CachedArtifact

Kind = Literal["artifact", "source", "report"]


class ModelRequest(NamedTuple):
    model: str
    """An absolute path, a name or a digest."""
    is_path: bool
    server: str
    token: str
    target: str | None
    options: dict[str, Any]
    """The other fields of `BuildSpec` and `ProofOptions` that are set."""
    is_folder: bool = False
    weights_folder: str = ""
    """Where the application's `configure` says that the weight files are, if not beside the model."""
    calibration: Sequence[str] = ()
    """The absolute places of a path's calibration data."""

    def key(self, kind: str) -> list[object]:
        """Return the key of a record about this model. A name means something only for one server and namespace."""
        parts = self.token.split("_")
        # A token ends with a digest of its namespace, unless an earlier release made it.
        namespace = parts[3] if len(parts) == 4 and parts[0] == "epc" else self.token
        return [f"{kind} of a folder" if self.is_folder else kind, self.server, namespace, self.model]

    @property
    def is_named(self) -> bool:
        return not (self.is_path or is_digest(self.model))

    def artifact_key(self, local: LocalModel | None, runtime: list[object]) -> list[object]:
        """Return the key of the artifact's record, given the model's digests and the runtime's identity."""
        model = local.identity() if local else self.key("source")
        return ["artifact", model, runtime, self.target, self.options]

    def digests(self, cache: LocalCache) -> LocalModel | None:
        """Return the digests of a path's files and of its calibration data; None for a name."""
        if not self.calibration:
            return self.path_digests(cache) if self.is_path else None
        # A record of its own, so that new data does not have the weights hashed again.
        key = ["calibration", self.calibration, self.is_folder]
        found = cache.read(key, LocalInputs)
        if not (found and are_unchanged(found.stamps)):
            found = LocalInputs.read("calibration", input_places(self.calibration, of_folder=self.is_folder))
            cache.write(key, found)
        return self.path_digests(cache).with_inputs("calibration", found)

    def path_digests(self, cache: LocalCache) -> LocalModel:
        """Return the digests of the files at `model`, which are hashed only if they have changed."""
        known, path = cache.read(self.files_key, LocalModel), Path(self.model)
        if known and known.is_unchanged():
            return known
        omit, weights = self.options.get("omit", []), Path(self.weights_folder) if self.weights_folder else None
        if self.is_folder:
            local = LocalModel.read_folder(path, omit, known, self.calibration)
        else:
            local = LocalModel.read(path, weights)
        cache.write(self.files_key, local)
        return local

    @property
    def slow_key(self) -> list[object]:
        """The key of the moment at which the server was last too slow."""
        return ["slow", self.server]

    @property
    def files_key(self) -> list[object]:
        """The key of the record of a path's digests."""
        if self.is_folder:
            return ["folder", self.model, self.options.get("omit", []), *self.calibration]
        return ["files", self.model, self.weights_folder] if self.weights_folder else ["files", self.model]

    def require_kind(self, *, is_folder: bool) -> None:
        """Raise `invalid_request` if a name turns out to be a folder's where one model was wanted, or the reverse."""
        if is_folder != self.is_folder:
            found, function = ("a folder of models", "bundle") if is_folder else ("one model", "session")
            raise Problem("invalid_request", f"{self.model} is {found}. Use epcache_client.{function}().")


class FetchTask(NamedTuple):
    """All that a helper is told."""

    kind: Kind
    request: ModelRequest
    cache_dir: str
    max_cache_bytes: int
    runtime: list[object]
    machine: dict[str, Any]
    local: LocalModel | None
    """The digests of a path, if the application has them."""
    cached: CachedArtifact | None
    """The artifact's record when the application started."""
    is_awaited: bool = True
    may_be_offline: bool = False
    """An unreachable server is worth no warning."""


def accepts_unproven(options: dict[str, Any]) -> bool:
    """Return whether the options let an accelerator run what nothing can compare with the source."""
    return bool(options.get("allow_unproven") or "load" in (options.get("require"), options.get("verify")))
