"""What a build is prepared from, which builds of a job share that, and in which order that keeps no slot waiting."""

from collections import Counter
from collections.abc import Iterable, Sequence

from pydantic_core import to_jsonable_python

from ep_context.compile.messages import Preparation
from epcache.domain.targets import Plan
from epcache_base.digests import digest_of
from epcache_client.protocol.builds import Build
from epcache_client.protocol.spec import BuildSpec


def preparation_of(build: Build) -> Preparation:
    """Return all that the prepare step gets of a build. The target is no part of that."""
    options = to_jsonable_python({name: getattr(build, name) for name in BuildSpec.fields_for_passes()})
    preparation = Preparation(model=build.model, files=build.files, samples=build.samples, options=options)
    if build.reference:
        preparation["reference"] = {"model": build.reference.model, "files": build.reference.files}
    return preparation


def preparation_key(build: Build) -> str:
    """Return what is equal for builds that can share a preparation."""
    return digest_of(preparation_of(build))


def repeated_preparations(builds: Iterable[Build]) -> set[str]:
    """Return the keys that several of the builds have."""
    return {key for key, count in Counter(map(preparation_key, builds)).items() if count > 1}


def preparing_first(groups: Sequence[dict[int, Plan]]) -> list[dict[int, Plan]]:
    """Return the groups with the first of each preparation ahead of the others, which would only wait for it."""
    keys = [preparation_key(next(iter(group.values())).build) for group in groups]
    first = {key: position for position, key in reversed(list(enumerate(keys)))}
    return [groups[position] for position in sorted(range(len(groups)), key=lambda n: first[keys[n]] != n)]
