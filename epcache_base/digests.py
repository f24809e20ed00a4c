"""Name a value by its content. Stored keys are made of these digests, so the spelling must never change."""

import hashlib
import json


def digest_of(value: object) -> str:
    """Return the SHA-256 of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
