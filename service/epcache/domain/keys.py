"""Cache keys. docs/reference/caching.md lists what goes into them."""

from collections.abc import Mapping, Sequence

from epcache.domain.targets import Plan
from epcache_base.digests import digest_of
from epcache_client.protocol.spec import BuildSpec, Effect

PIPELINE_VERSION = 5
"""Raise it with any change that makes the same inputs give another result. tests/library/test_results.py tells."""


def source_digest(model: str, files: Mapping[str, str]) -> str:
    """Return one digest for a model and its weight files, as they were sent."""
    return digest_of([model, files])


def request_keys(group: Sequence[Plan], files: Sequence[Mapping[str, str]] | None = None) -> list[str]:
    """Return a key for each plan over the bytes as they were sent. It needs no parsing, and leads to an artifact's key.

    `files` replaces each build's weight files.
    """
    files = [plan.build.files for plan in group] if files is None else files
    return _keys(group, [["sent", plan.build.model, each] for plan, each in zip(group, files, strict=True)])


def artifact_keys(group: Sequence[Plan], prepared_digests: Sequence[str]) -> list[str]:
    """Return a key for each plan over its prepared model, which is the same however the model was saved."""
    return _keys(group, [["prepared", digest] for digest in prepared_digests], *BuildSpec.fields_with(Effect.DIGEST))


def _keys(group: Sequence[Plan], contents: Sequence[object], *without: str) -> list[str]:
    own = [
        digest_of({"pipeline": PIPELINE_VERSION, "content": content, "spec": plan.resolved_spec(*without)})
        for plan, content in zip(group, contents, strict=True)
    ]
    members, apart = sorted(set(own)), [] if group[0].shares_blob else ["apart"]
    return own if len(members) == 1 else [digest_of([key, members, *apart]) for key in own]
