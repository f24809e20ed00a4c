"""Access tokens. Only a digest of each is kept; they are random, so a slow hash would add nothing."""

import hashlib
import hmac
import re
import secrets
from collections.abc import Collection
from datetime import datetime
from typing import Literal

from sqlalchemy import Connection, insert, select

from epcache.store.index.database import Database
from epcache.store.index.schema import tokens
from epcache_base.problems import Problem
from epcache_client.protocol.spec import OpenModel

Scope = Literal["device", "read", "compile", "admin", "agent", "metrics"]
INCLUDED: dict[Scope, set[Scope]] = {
    "device": {"device"},
    "read": {"device", "read"},
    "compile": {"device", "read", "compile"},
    "admin": {"device", "read", "compile", "admin"},
    "agent": {"agent"},
    "metrics": {"metrics"},
}
"""What each scope may do. An agent supplies native code, and `metrics` spans all namespaces, so each stands alone."""

_TOKEN = re.compile(r"epc_([0-9a-f]{12})_[0-9a-f]{64}(_[0-9a-f]{16})?")
"""The last part stands for the namespace, so that a client's cache outlasts its token. Earlier tokens lack it."""


class Token(OpenModel):
    id: str
    name: str
    namespace: str
    scope: Scope
    created_at: datetime
    expires_at: datetime | None
    revoked: bool


class Tokens:
    def __init__(self, database: Database) -> None:
        self._database = database

    def create(self, name: str, namespace: str, scope: Scope, seconds: float | None) -> tuple[Token, str]:
        """Create a token that lasts `seconds`, or for ever. Return it with its secret, which is not stored."""
        token_id, now = secrets.token_hex(6), self._database.now()
        secret = f"epc_{token_id}_{secrets.token_hex(32)}_{_digest(namespace)[:16]}"
        row = {"id": token_id, "name": name, "namespace": namespace, "scope": scope, "revoked": False}
        row |= {"created_at": now, "expires_at": None if seconds is None else now + seconds}
        token = Token.model_validate(row)
        with self._database.write() as connection:
            connection.execute(insert(tokens), row | {"digest": _digest(secret)})
        return token, secret

    def all(self) -> list[Token]:
        """Return the tokens of every namespace, oldest first."""
        with self._database.read() as connection:
            rows = connection.execute(select(tokens).order_by(tokens.c.created_at))
            return [Token.model_validate(row._asdict()) for row in rows]

    def revoke(self, token_id: str) -> None:
        """Revoke a token, or raise `not_found`. The row stays, so revoking the last one does not open the server."""
        with self._database.write() as connection:
            if not connection.execute(tokens.update().filter_by(id=token_id).values(revoked=True)).rowcount:
                raise Problem("not_found", "No token has that id. `epcache token list` shows the ids.")

    def are_in_use(self) -> bool:
        """Return whether any token was ever created."""
        return self._database.row("SELECT id FROM tokens LIMIT 1") is not None

    def check(self, secret: str) -> tuple[str, Scope, str]:
        """Return a token's namespace, scope and id. Raises `unauthorized` if it is unknown, revoked or expired."""
        query = "SELECT digest, revoked, expires_at, namespace, scope, id FROM tokens WHERE id = :id"
        parsed = _TOKEN.fullmatch(secret)
        row = self._database.row(query, id=parsed[1]) if parsed else None
        if row is None or not hmac.compare_digest(row[0], _digest(secret)):
            raise Problem("unauthorized", "The token is not known here. Make one with `epcache token create`.")
        _, revoked, expires_at, namespace, scope, token_id = row
        if revoked or (expires_at is not None and expires_at <= self._database.now()):
            raise Problem("unauthorized", f"The token {'was revoked' if revoked else 'has expired'}. Get a new one.")
        return namespace, scope, token_id


def withdrawn_among(connection: Connection, token_ids: Collection[str]) -> set[str]:
    """Return those of these tokens whose agents' work has been withdrawn."""
    query = select(tokens.c.id).where(tokens.c.id.in_(token_ids), tokens.c.withdrawn)
    return set(connection.scalars(query)) if token_ids else set()


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()
