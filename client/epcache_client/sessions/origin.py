"""Where a session or a folder came from, and what was shown of it."""

from typing import NamedTuple

from epcache_base.problems import Problem
from epcache_client.protocol.verification import Verified, least_of
from epcache_client.sessions.artifact_loader import Warn
from epcache_client.sessions.records import CachedArtifact


class Origin(NamedTuple):
    origin: str
    """`cache`, `server` or `package` for an artifact; `source` if the provider compiled it in this start; or `cpu`."""
    key: str | None
    """The server's key; None for what was compiled here."""
    target: str | None
    version: str | None
    problem: Problem | None
    """Why it is not a server's artifact, or else what was not shown of it."""
    verified: Verified
    """What a server or this machine has shown. The source on the CPU provider has the right outputs by definition."""


def origin_of(place: str, record: CachedArtifact, passed: list[str], warn: Warn, *, is_folder: bool) -> Origin:
    """Return what the server's proofs and the self-tests that have `passed` show, with a problem if little."""
    origin = Origin(place, record.key, record.target, record.version, None, "load")
    if record.proofs is None:
        problem = Problem("unproven", "An earlier release has fetched it, with no self-test. A server renews it.")
        return origin._replace(problem=None if record.device == "cpu" else problem)
    verified = least_of("outputs" if path in passed else each for path, each in record.proofs.items())
    if verified == "outputs":
        return origin._replace(verified=verified)
    problem = Problem("unproven", "No output of it has been compared with the source's, on the server or here.")
    warn(problem.code, problem.detail)
    return origin._replace(problem=problem, verified=verified if is_folder else "load")
