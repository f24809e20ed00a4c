"""Bind an object store to one index.

An index deletes the blobs that it no longer needs, and cannot know that another index needs the same ones.
"""

from typing import TYPE_CHECKING

from sqlalchemy import select, text

from epcache.domain.errors import Outage
from epcache.store.index.database import Database
from epcache.store.index.schema import blobs, index_identity

if TYPE_CHECKING:
    from epcache.store.blobs.object_store import ObjectBlobs

_BLOBS_COMPARED = 20
# A copy of a database has the same rows, but another name or another number for the table. A replica has neither.
_PLACE_IN_POSTGRES = text("SELECT current_database() || ' ' || 'index_identity'::regclass::oid")


class ForeignStore(Outage):
    """The store is another index's. To work that is under way, that is an outage."""

    def __init__(self) -> None:
        super().__init__("The object store")
        self.detail = (
            "The object store belongs to another index, and each would delete the other's blobs. Check database_url "
            "and data_dir, or give this index a store_url of its own. If this index replaces the other, stop every "
            "process of the other, and run `epcache fsck --adopt-store`."
        )


class Binding:
    """The store has an object that names its index."""

    def __init__(self, database: Database, store: "ObjectBlobs") -> None:
        self._database = database
        self._store = store
        self._was_own = False
        with database.read() as connection:
            row = connection.execute(select(index_identity)).one()
            place = [connection.scalar(_PLACE_IN_POSTGRES)] if database.is_shared else []
        self._name, self._predates_binding = " ".join([row.id, *place]), row.predates_binding

    def require(self, *, afresh: bool) -> None:
        """Raise `ForeignStore` unless the store is this index's. Only with `afresh` is it asked a second time."""
        if self._was_own and not afresh:
            return
        if (owner := self._store.read_owner()) is None:
            if self._may_claim():
                self.adopt()
            owner = self._store.read_owner()  # another process may have claimed it meanwhile
        self._was_own = owner == self._name
        if not self._was_own:
            raise ForeignStore

    def adopt(self) -> None:
        """Make the store this index's, whoever had it."""
        self._store.write_owner(self._name)

    def _may_claim(self) -> bool:
        """Return whether a store that names no index is empty, or was filled by this one under an earlier release."""
        if not self._store.has_blobs():
            return True
        query = select(blobs.c.namespace, blobs.c.digest, blobs.c.stamp).limit(_BLOBS_COMPARED)
        with self._database.read() as connection:
            rows = connection.execute(query).all()
        stamps = [(row.stamp, stat.stamp) for row in rows if (stat := self._store.stat(row.namespace, row.digest))]
        # A fleet's cache may be empty but for leftovers, or its objects may have been copied from another bucket.
        is_upgraded_fleet = self._database.is_shared and self._predates_binding and bool(stamps or not rows)
        return is_upgraded_fleet or any(recorded == found for recorded, found in stamps)
