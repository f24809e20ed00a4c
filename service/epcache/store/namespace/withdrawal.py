"""Withdraw all that the agents of one token have built, proven and disproved."""

import contextlib
from datetime import UTC, datetime
from typing import NamedTuple

from pydantic import ValidationError
from sqlalchemy import select, update

from epcache.domain import proofs
from epcache.store.index.schema import agent_builds, artifacts, disproofs, tokens
from epcache.store.namespace.disproofs import Disproofs
from epcache.store.store import Store
from epcache_client.protocol.manifest import Disproof, Manifest


class Withdrawn(NamedTuple):
    artifacts: int
    """Those that its agents built, whether they are still stored or not."""
    proofs: int
    """How many other artifacts lost a proof."""
    disproofs: int


def withdraw(store: Store, token_id: str) -> Withdrawn:
    """Withdraw a revoked token's work. If this is cut off, calling it again does the rest."""
    database = store.database
    with database.write() as connection:  # first, so that no job that is ending can publish more
        marking = update(tokens).filter_by(id=token_id).values(withdrawn=True).returning(tokens.c.namespace)
        namespace = connection.scalars(marking).one()
        builds = connection.execute(select(agent_builds).filter_by(token=token_id)).all()
        naming = {
            table: connection.scalars(
                select(table.c.key).filter_by(namespace=namespace).where(text.contains(f'"{token_id}"'))
            ).all()
            for table, text in ((artifacts, artifacts.c.manifest), (disproofs, disproofs.c.record))
        }
    known = Disproofs(store, namespace)
    detail = f"An agent with the token {token_id} built it, and that token's work was withdrawn."
    for build in builds:
        disproof = Disproof(at=datetime.now(UTC), detail=detail, samples=None, files=build.files)
        known.distrust(build.key, disproof.model_copy(update={"withdrawn_token": token_id}), build.embedded)
    built = {build.key for build in builds}
    forgotten = sum(known.forget_findings_of(key, token_id) for key in built.union(naming[disproofs]))
    changed = [key for key in naming[artifacts] if _drop_proofs(store, namespace, key, token_id)]
    return Withdrawn(len(built), len(changed), forgotten)


def _drop_proofs(store: Store, namespace: str, key: str, token_id: str) -> bool:
    row = {"namespace": namespace, "key": key}
    with store.database.write() as connection, contextlib.suppress(ValidationError):  # one that is unreadable
        stored = connection.scalar(select(artifacts.c.manifest).filter_by(**row))
        manifest = Manifest.model_validate_json(stored or "")
        if proofs.drop_proofs_of(manifest, {token_id}):
            connection.execute(update(artifacts).filter_by(**row).values(manifest=manifest.model_dump_json()))
            return True
    return False
