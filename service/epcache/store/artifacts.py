"""The artifacts of one namespace."""

import contextlib
from collections.abc import Iterable, Mapping

from pydantic import ValidationError
from sqlalchemy import delete, insert, select, update

from ep_context.files import sha256_of
from epcache.manifest import Manifest
from epcache.store import holds
from epcache.store.schema import aliases, artifacts
from epcache.store.store import Store


class DamagedError(Exception):
    """An artifact is in the index but cannot be read back. The message says why."""


class Artifacts:
    def __init__(self, store: Store, namespace: str) -> None:
        self._store = store
        self._namespace = namespace

    def get(self, key: str) -> Manifest | None:
        with self._store.database.read() as connection:
            stored = connection.scalar(select(artifacts.c.manifest).filter_by(namespace=self._namespace, key=key))
        if stored is None:
            return None
        try:
            manifest = Manifest.model_validate_json(stored)
        except ValidationError:
            raise DamagedError("its manifest is unreadable") from None
        for file in manifest.stored_files():
            size = self._store.blobs.size(self._namespace, file.sha256)
            if size != file.size:
                state = "is missing" if size is None else f"has {size:,} bytes instead of {file.size:,}"
                raise DamagedError(f"its stored file {file.name} {state}")
        return manifest

    def check_contents(self, manifest: Manifest) -> None:
        for file in manifest.stored_files():
            with contextlib.closing(self._store.blobs.open(self._namespace, file.sha256)) as reader:
                if sha256_of(reader.chunks(0, file.size)) != file.sha256:
                    raise DamagedError(f"its stored file {file.name} no longer has its digest")

    def by_request(self, request_key: str) -> Manifest | None:
        with self._store.database.read() as connection:
            key = connection.scalar(select(aliases.c.key).filter_by(namespace=self._namespace, request_key=request_key))
        return None if key is None else self.get(key)

    def publish(self, manifests: Iterable[Manifest]) -> None:
        """Write the rows, all or none, that make artifacts visible. Their blobs must be stored and held."""
        with self._store.database.write() as connection:
            for manifest in manifests:
                row, owner = {"namespace": self._namespace, "key": manifest.key}, f"artifact:{manifest.key}"
                connection.execute(delete(artifacts).filter_by(**row))
                content = {"manifest": manifest.model_dump_json(), "created_at": manifest.created_at.timestamp()}
                connection.execute(insert(artifacts), row | content)
                holds.release(connection, self._namespace, owner)
                holds.hold(connection, self._namespace, owner, (file.sha256 for file in manifest.stored_files()))

    def amend(self, manifest: Manifest) -> None:
        with self._store.database.write() as connection:
            row = update(artifacts).filter_by(namespace=self._namespace, key=manifest.key)
            connection.execute(row.values(manifest=manifest.model_dump_json()))

    def remember(self, keys_by_request: Mapping[str, str], sources_by_key: Mapping[str, Iterable[str]]) -> None:
        """Let requests find their artifacts, and keep each one's latest source for other shapes and proofs."""
        with self._store.database.write() as connection:
            for request_key, key in keys_by_request.items():
                row = {"namespace": self._namespace, "request_key": request_key}
                connection.execute(delete(aliases).filter_by(**row))
                connection.execute(insert(aliases), row | {"key": key})
            for key, digests in sources_by_key.items():
                holds.release(connection, self._namespace, f"source:{key}")
                holds.hold(connection, self._namespace, f"source:{key}", digests)
