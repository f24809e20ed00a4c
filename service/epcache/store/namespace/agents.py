"""The agents of one namespace, and the one call that each may have.

An agent has no queue. A task that DBOS has started takes an agent, and leaves its calls in that agent's row.
"""

import contextlib
import functools
import secrets
from collections.abc import Iterator
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Select, delete, func, insert, or_, select, update

from epcache.config.settings import Settings
from epcache.domain.agents import Agent, Equipment, equipment_of
from epcache.store.index import holds, schema
from epcache.store.index.locks import LEASE_SECONDS
from epcache.store.index.schema import agents, blobs, tokens
from epcache.store.store import Store
from epcache_base.problems import Problem
from epcache_client.http.connection import parse
from epcache_client.protocol.agents import Announcement, Answer, Assignment, Call
from epcache_client.protocol.reports import AgentIdentity

KEEP_SECONDS = 90 * 24 * 3600
"""How long an agent's targets stay listed after it was last heard from, so that their artifacts are found."""
_MAX_AGENTS = 1000
_ANY_AGENT = "SELECT id FROM agents WHERE namespace = :namespace LIMIT 1"


class CallState(NamedTuple):
    is_open: bool
    """False if the agent has gone, or no longer has the call."""
    answer: Answer | None = None


def trusted(now: float) -> ColumnElement[bool]:
    """Return the condition that an agent's token is in force."""
    valid = select(tokens.c.id).where(~tokens.c.revoked, or_(tokens.c.expires_at.is_(None), tokens.c.expires_at > now))
    return agents.c.token.in_(valid)


def live(now: float, settings: Settings) -> ColumnElement[bool]:
    """Return the condition that an agent can take a call."""
    return trusted(now) & ~agents.c.has_left & (agents.c.seen_at > now - settings.agent_timeout)


def delete_older_than(connection: Connection, before: float) -> None:
    """Forget the agents that were last heard from before that time."""
    connection.execute(delete(agents).where(agents.c.seen_at < before))


def owner_of(call_id: str) -> str:
    """Return the owner of the holds on what an agent uploads for a call."""
    return f"call:{call_id}"


@functools.lru_cache(maxsize=_MAX_AGENTS)
def _equipment(announcement: str) -> Equipment:
    return equipment_of(parse(Announcement, announcement.encode()))


class Agents:
    def __init__(self, settings: Settings, store: Store, namespace: str) -> None:
        self._settings = settings
        self._store = store
        self._database = store.database
        self._namespace = namespace

    def all(self) -> list[Agent]:
        """Return those whose token is in force, the one that joined last first."""
        if not self._database.row(
            _ANY_AGENT, namespace=self._namespace
        ):  # far quicker, and each machine's request asks
            return []
        now = self._database.now()
        row, is_live_now = agents.c, live(now, self._settings)
        query = select(row.id, row.token, row.announcement, row.seen_at, is_live_now, row.busy_until > now)
        query = query.filter_by(namespace=self._namespace).where(trusted(now)).order_by(agents.c.joined_at.desc())
        with self._database.read() as connection:
            rows = connection.execute(query).all()
        found = []
        for agent_id, token, announcement, seen_at, is_live, is_busy in rows:
            with contextlib.suppress(Problem, ValueError):  # another release took what this one cannot read
                equipment = _equipment(announcement)
                identity = AgentIdentity(id=agent_id, name=equipment.announcement.name, token=token)
                found.append(Agent(identity, equipment, now - seen_at, bool(is_live), bool(is_busy)))
        return found

    # What an agent does. Each raises `not_found` for an agent or a call that is not this token's.

    def join(self, token: str, equipment: Equipment) -> str:
        """Record an agent in place of its earlier, ended runs, and return its id."""
        agent_id, own = secrets.token_hex(8), {"namespace": self._namespace, "token": token}
        own |= {"toolchain": equipment.toolchain, "name": equipment.announcement.name}
        with self._database.write() as connection:
            now = self._database.now()
            connection.execute(delete(agents).filter_by(**own).where(~live(now, self._settings)))
            count = select(func.count()).select_from(agents).filter_by(namespace=self._namespace).where(trusted(now))
            if (connection.scalar(count) or 0) >= _MAX_AGENTS:
                raise Problem("too_large", f"A namespace has at most {_MAX_AGENTS:,} agents. Revoke unused tokens.")
            row = {"id": agent_id, "announcement": equipment.announcement.model_dump_json(), "has_left": False}
            connection.execute(insert(agents), own | row | {"joined_at": now, "seen_at": now, "busy_until": 0})
        return agent_id

    def hear_from(self, agent_id: str, token: str, *, has_left: bool = False) -> None:
        """Record that an agent is alive, or that it has stopped."""
        row = update(agents).filter_by(id=agent_id, namespace=self._namespace, token=token, has_left=False)
        with self._database.write(durable=False) as connection:
            if not connection.execute(row.values(seen_at=self._database.now(), has_left=has_left)).rowcount:
                raise Problem("not_found", "This token has no such agent. Join again.")

    def assignment(self, agent_id: str, token: str) -> Assignment:
        """Return the agent's task, and its call unless that is answered."""
        query = self._own(agent_id, agents.c.task, agents.c.call, agents.c.answer.is_not(None)).filter_by(token=token)
        with self._database.read() as connection:
            task, call, is_answered = connection.execute(query).first() or (None, None, False)
        return Assignment(task=task, call=Call.model_validate_json(call) if call and not is_answered else None)

    def open_call(self, agent_id: str, token: str, call_id: str) -> Call:
        """Return a call that is the agent's, and waits for its answer."""
        call = self.assignment(agent_id, token).call
        if call is None or call.id != call_id:
            raise Problem("not_found", "The agent has no such call: it is answered, withdrawn or another's.")
        return call

    def uploads_of(self, call_id: str) -> dict[str, int]:
        """Return the size of each file that an agent has sent for a call, by digest."""
        held = schema.holds
        own = select(held.c.digest).filter_by(namespace=self._namespace, owner=owner_of(call_id))
        query = select(blobs.c.digest, blobs.c.size).filter_by(namespace=self._namespace)
        with self._database.read() as connection:
            in_force = own.where(holds.in_force(self._database.now()))
            return dict(connection.execute(query.where(blobs.c.digest.in_(in_force))).all())

    def answer(self, agent_id: str, call_id: str, answer: Answer) -> None:
        """Record the first answer to the agent's call. Any other changes nothing."""
        row = update(agents).filter_by(id=agent_id, call_id=call_id, answer=None)
        with self._database.write(durable=False) as connection:
            connection.execute(row.values(answer=answer.model_dump_json()))

    # What a task does

    @contextlib.contextmanager
    def employ(self, agent_id: str) -> Iterator[str | None]:
        """Take a live agent that is free, for as long as the block or this process lasts.

        The block gets the id that the agent knows the task by; None if it could not be taken.
        """
        task, row = secrets.token_hex(8), update(agents).filter_by(id=agent_id, namespace=self._namespace)
        no_call = dict.fromkeys(("call_id", "call", "answer"))
        with self._database.write(durable=False) as connection:
            now = self._database.now()
            free = row.where(live(now, self._settings), agents.c.busy_until <= now)
            left_over = connection.scalar(select(agents.c.call_id).filter_by(id=agent_id))
            is_taken = connection.execute(free.values(task=task, busy_until=now + LEASE_SECONDS, **no_call)).rowcount
            if is_taken and left_over:  # the call of a worker that died
                holds.release(connection, self._namespace, owner_of(left_over))
        if not is_taken:
            yield None
            return
        own = row.filter_by(task=task)
        self._store.heartbeat.keep(task, lambda connection, until: connection.execute(own.values(busy_until=until)))
        try:
            yield task
        finally:
            self._store.heartbeat.drop(task)
            with contextlib.suppress(Problem, OSError), self._database.write(durable=False) as connection:
                connection.execute(own.values(task=None, busy_until=0, **no_call))

    def post(self, agent_id: str, task: str, call: Call) -> None:
        """Give the task's agent a call, in place of any other."""
        row = update(agents).filter_by(id=agent_id, task=task)
        with self._database.write(durable=False) as connection:
            connection.execute(row.values(call_id=call.id, call=call.model_dump_json(), answer=None))

    def state_of(self, agent_id: str, call_id: str) -> CallState:
        """Return how a call stands. Just after an outage, silence is not held against an agent."""
        now = self._database.now()
        is_there = live(now, self._settings)
        if not self._database.steady_for(self._settings.agent_timeout):
            is_there = ~agents.c.has_left
        query = select(is_there, agents.c.answer).filter_by(id=agent_id, call_id=call_id).where(trusted(now))
        with self._database.read() as connection:
            is_open, answer = connection.execute(query).first() or (False, None)
        return CallState(bool(is_open), parse(Answer, answer.encode()) if answer else None)

    def release_uploads(self, call_id: str) -> None:
        """End the holds on what an agent sent for a call."""
        with self._database.write(durable=False) as connection:
            holds.release(connection, self._namespace, owner_of(call_id))

    def _own(self, agent_id: str, *columns: Any) -> Select[*tuple[Any, ...]]:
        """Select from the row of an agent that has a task whose worker is alive."""
        row = select(*columns).filter_by(id=agent_id, namespace=self._namespace)
        return row.where(agents.c.busy_until > self._database.now(), trusted(self._database.now()))
