"""Join uploaded parts into one file. Parts are ordinary uploads, so any API process can take the next one."""

import contextlib
from collections.abc import Iterator, Sequence

from epcache.store.index import holds
from epcache.store.namespace.cache import Cache, missing_uploads
from epcache.uploads.spool import Spools, UploadLimits, check_digest
from epcache_base.problems import Problem


def assemble(cache: Cache, digest: str, parts: Sequence[str], owner: str = holds.UPLOAD) -> int:
    """Store the joined `parts` as the upload `digest`, held by their `owner`, and return its size.

    Raises `missing_uploads`, `too_large` or `digest_mismatch`. The parts are released on success and on a mismatch.
    """
    store, contents = cache.store, cache.files
    with store.scratch() as scratch, Spools.within(scratch) as spools:
        store.hold(cache.namespace, scratch.name, {digest, *parts})
        # The response to an earlier attempt may have been lost. An agent must show that it has the bytes.
        if owner == holds.UPLOAD and contents.find_damage(digest) is None:
            return contents.size(digest) or 0
        missing = [part for part in dict.fromkeys(parts) if contents.find_damage(part)]
        if missing:
            raise missing_uploads(missing)
        size = sum(contents.size(part) or 0 for part in parts)
        UploadLimits(cache.settings, "The file").charge(size)
        spools.reserve(size)
        try:
            file = spools.copy(_chunks(cache, parts))
            check_digest(digest, file.digest)
            contents.put_upload(scratch.name, digest, file.path, owner)
        except Problem as problem:
            if problem.code == "digest_mismatch":
                contents.release_uploads(parts, owner)
            raise
        contents.release_uploads([part for part in parts if part != digest], owner)
        return file.size


def _chunks(cache: Cache, parts: Sequence[str]) -> Iterator[bytes]:
    for part in parts:
        with contextlib.closing(cache.store.blobs.open(cache.namespace, part)) as reader:
            yield from reader.chunks(0, reader.stat.size)
