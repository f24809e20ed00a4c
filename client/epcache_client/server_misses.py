"""Remember that a server had no artifact to give, and what it knows against the source."""

from epcache_client.local_cache import LASTING, LocalCache, digest_of
from epcache_client.model_request import ModelRequest
from epcache_client.problems import Problem, fault_in


class ServerMiss:
    """The last failed fetch of one artifact. The application and its helpers both write it."""

    def __init__(self, cache: LocalCache, request: ModelRequest, artifact_key: object) -> None:
        self._cache = cache
        self._key = ["missed", artifact_key]
        self._asked = digest_of([request.server, request.token])

    def is_recorded(self) -> bool:
        """Return whether it was this server, with this token, that failed."""
        return self._cache.read(self._key).get("asked") == self._asked

    def problem(self) -> Problem | None:
        """Return that failure. A start that does not wait for the server again still reports it."""
        record = self._cache.read(self._key)
        is_own = record.get("asked") == self._asked and "problem" in record
        return Problem.from_document(record["problem"]) if is_own else None

    def fault(self, provider: str) -> str | None:
        """Return what any server has found wrong with the source on this provider. That outweighs a local check."""
        record = self._cache.read(self._key)
        if "finding" in record:
            return fault_in(Problem.from_document(record["finding"]), provider)
        return "A server has found its outputs wrong." if record.get("is_wrong") else None  # in a released cache

    def record(self, problem: Problem) -> None:
        """Store a failure. A later outage does not undo what was found against the source."""
        document = {name: value for name, value in problem.document().items() if name != "log"}
        earlier = self._cache.read(self._key)
        known = {name: earlier[name] for name in ("finding", "is_wrong") if earlier.get(name)}
        if fault_in(problem):
            known = {"finding": document}
        self._cache.write(self._key, {"asked": self._asked, "problem": document, **known, LASTING: bool(known)})

    def clear(self) -> None:
        """Forget it, since the artifact has come."""
        self._cache.take(self._key)
