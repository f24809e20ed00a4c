"""Which builds of a job start from the same prepared model, and in which order that keeps no slot waiting."""

from collections import Counter
from collections.abc import Iterable, Sequence

from epcache.domain.keys import digest_of
from epcache.domain.targets import Plan
from epcache_client.protocol.builds import Build

_READ_BY_PREPARATION = {"model", "files", "samples", "dims", "shapes", "ranges", "fix", "cpu", "reference"}


def preparation_key(build: Build) -> str:
    """Return a digest of all that the preparation reads of a build. The target is no part of that."""
    return digest_of(build.model_dump(mode="json", include=_READ_BY_PREPARATION))


def repeated_preparations(builds: Iterable[Build]) -> set[str]:
    """Return the keys that several of the builds have."""
    return {key for key, count in Counter(map(preparation_key, builds)).items() if count > 1}


def preparing_first(groups: Sequence[dict[int, Plan]]) -> list[dict[int, Plan]]:
    """Return the groups with the first of each preparation ahead of the others, which would only wait for it."""
    keys = [preparation_key(next(iter(group.values())).build) for group in groups]
    first = {key: position for position, key in reversed(list(enumerate(keys)))}
    return [groups[position] for position in sorted(range(len(groups)), key=lambda n: first[keys[n]] != n)]
