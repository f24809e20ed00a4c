"""Remember that a server had no artifact to give, so that a start with a local one need not wait for it again."""

from epcache_client.local_cache import LocalCache, digest_of
from epcache_client.model_request import ModelRequest
from epcache_client.problems import Problem, causes_of

_WRONG_OUTPUT_CODES = {"disproved", "output_mismatch"}


def shows_wrong_outputs(problem: Problem) -> bool:
    """Return whether the provider would repeat the fault if it compiled the source."""
    return bool(causes_of(problem) & _WRONG_OUTPUT_CODES)


class ServerMiss:
    """The last failed fetch of one artifact. The application and its helpers both write it."""

    def __init__(self, cache: LocalCache, request: ModelRequest, artifact_key: object) -> None:
        self._cache = cache
        self._key = ["missed", artifact_key]
        self._asked = digest_of([request.server, request.token])

    def is_recorded(self) -> bool:
        """Return whether it was this server, with this token, that failed."""
        return self._cache.read(self._key).get("asked") == self._asked

    def had_wrong_outputs(self) -> bool:
        """Return whether any server has found the outputs wrong. Its proof outweighs a local check."""
        return bool(self._cache.read(self._key).get("is_wrong"))

    def record(self, problem: Problem) -> None:
        """Store a failure. A later outage does not undo a finding of wrong outputs."""
        is_wrong = shows_wrong_outputs(problem) or self.had_wrong_outputs()
        self._cache.write(self._key, {"asked": self._asked, "is_wrong": is_wrong})

    def clear(self) -> None:
        """Forget it, since the artifact has come."""
        self._cache.take(self._key)
