"""Remember what a provider gets wrong in a source, whatever shapes, options or runtime that was found with."""

from epcache_client.local_cache import LASTING, LocalCache
from epcache_client.local_model import LocalModel
from epcache_client.model_request import ModelRequest
from epcache_client.problems import Problem, fault_in

_ANY_PROVIDER = "*"


class KnownFaults:
    """They outweigh a local check. The application and its helpers both write them."""

    def __init__(self, cache: LocalCache, request: ModelRequest, local: LocalModel | None) -> None:
        self._cache = cache
        self._key = ["faults", [local.model, local.files] if local else request.model]

    def on(self, provider: str) -> str | None:
        """Return what is known against the source on this provider."""
        known = self._read()
        return known.get(provider) or known.get(_ANY_PROVIDER)

    def add(self, provider: str, detail: str) -> None:
        """Keep one fault."""
        self._write(self._read() | {provider: detail})

    def add_from(self, refusal: Problem) -> None:
        """Keep what a server's refusal shows. One that names no provider counts for all."""
        listed = {each["provider"]: each["detail"] for each in reversed(refusal.extra.get("faults", []))}
        if fault := fault_in(refusal):
            self._write(self._read() | (listed or {_ANY_PROVIDER: fault}))

    def clear(self, provider: str) -> None:
        """Forget a provider's, since its outputs were proven with no repair."""
        self._write({name: detail for name, detail in self._read().items() if name not in (provider, _ANY_PROVIDER)})

    def _read(self) -> dict[str, str]:
        return dict(self._cache.read(self._key).get("by_provider", {}))

    def _write(self, known: dict[str, str]) -> None:
        if known != self._read():
            self._cache.write(self._key, {"by_provider": known, LASTING: bool(known)})
