"""Remember that a server had no artifact to give, so that a start with a local one need not wait for it again."""

from epcache_client.local_cache import LocalCache, digest_of
from epcache_client.model_request import ModelRequest
from epcache_client.problems import Problem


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

    def had_wrong_outputs(self) -> bool:
        """Return whether an earlier release has stored that a server found the outputs wrong."""
        return bool(self._cache.read(self._key).get("is_wrong"))

    def record(self, problem: Problem) -> None:
        """Store a failure."""
        document = {name: value for name, value in problem.document().items() if name != "log"}
        self._cache.write(self._key, {"asked": self._asked, "problem": document, "is_wrong": self.had_wrong_outputs()})

    def clear(self) -> None:
        """Forget it, since the artifact has come."""
        self._cache.take(self._key)
