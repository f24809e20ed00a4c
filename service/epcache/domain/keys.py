"""Cache keys. docs/caching.md lists what goes into them."""

import hashlib
import json
from collections.abc import Mapping, Sequence

from epcache.domain.targets import Plan

PIPELINE_VERSION = 2
"""Raise it with any change that makes the same inputs give another result."""


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def request_keys(group: Sequence[Plan], files: Sequence[Mapping[str, str]] | None = None) -> list[str]:
    """Keys over the bytes as they were sent, which need no parsing. Each is an alias of an artifact's key."""
    files = [plan.build.files for plan in group] if files is None else files
    return _keys(group, [["sent", plan.build.model, each] for plan, each in zip(group, files, strict=True)])


def artifact_keys(group: Sequence[Plan], prepared_digests: Sequence[str]) -> list[str]:
    """Keys over the prepared models, which are the same however a model was saved."""
    return _keys(group, [["prepared", digest] for digest in prepared_digests], with_shapes=False)


def _keys(group: Sequence[Plan], contents: Sequence[object], *, with_shapes: bool = True) -> list[str]:
    own = [
        digest_of(
            {
                "pipeline": PIPELINE_VERSION,
                "content": content,
                # A prepared model has its shapes in it.
                "shapes": [plan.build.dims, plan.build.shapes] if with_shapes else None,
                "target": [plan.recipe["target"]["name"], plan.recipe["target"]["fingerprint"]],
                "precision": plan.recipe["precision"],
                "options": plan.recipe["options"],
                "memory_budget": plan.build.memory_budget,
                "cpu": plan.build.cpu,
            }
        )
        for plan, content in zip(group, contents, strict=True)
    ]
    members = sorted(set(own))
    return own if len(members) == 1 else [digest_of([key, members]) for key in own]
