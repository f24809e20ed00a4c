"""The outlines of stored models. Each lasts as long as its model's blob, so that a hit reads no model."""

from collections.abc import Collection, Mapping

from sqlalchemy import select, update

from epcache.domain.bundle_layout import Outline
from epcache.store.index.database import Database
from epcache.store.index.schema import blobs


class Outlines:
    def __init__(self, database: Database, namespace: str) -> None:
        self._database = database
        self._namespace = namespace

    def get(self, digests: Collection[str]) -> dict[str, Outline]:
        """Return those that are known, by the model's digest."""
        query = select(blobs.c.digest, blobs.c.outline).filter_by(namespace=self._namespace)
        with self._database.read() as connection:
            rows = connection.execute(query.where(blobs.c.digest.in_(digests), blobs.c.outline.is_not(None)))
            return {digest: Outline.model_validate_json(outline) for digest, outline in rows}

    def put(self, outlines: Mapping[str, Outline]) -> None:
        """Store outlines by their models' digests."""
        with self._database.write() as connection:
            for digest, outline in outlines.items():
                row = update(blobs).filter_by(namespace=self._namespace, digest=digest)
                connection.execute(row.values(outline=outline.model_dump_json()))
