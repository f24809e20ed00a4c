"""Pass a step's calls on to the agents of its task, and their answers back. Files go by way of the store."""

import contextlib
import json
import random
import secrets
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from ep_context.compile.hosts import agent_calls
from ep_context.payload import Payload
from epcache.domain.agents import Crew, Role, crews_for, needs_agent, require_crew
from epcache.domain.errors import Outage
from epcache.domain.targets import Plan
from epcache.steps.progress import Progress
from epcache.store.index import holds
from epcache.store.namespace.cache import Cache
from epcache_base.files import sha256_of_chunks
from epcache_base.paths import file_within
from epcache_base.problems import Problem
from epcache_client.protocol.agents import Answer, Call
from epcache_client.protocol.builds import File

_POLL_SECONDS = 0.01
_RETRY_SECONDS = 0.5
_STARTED_AT = time.monotonic()


class AgentFault(Exception):
    """The agent's process did not finish a call. The step is to end as if that had been its own."""

    def __init__(self, name: str, answer: Answer) -> None:
        self.name = name
        self.answer = answer


def free_crews(cache: Cache, plans: Sequence[Plan]) -> list[Crew]:
    """Return the crews that could start on a group now. Raises if the time to wait for one is over."""
    agents, wait = cache.agents.all(), cache.settings.agent_wait
    # While this process was down, the server may have been too, and no agent could call.
    uptime = time.monotonic() - _STARTED_AT
    require_crew(plans, [each._replace(silent_seconds=min(each.silent_seconds, uptime)) for each in agents], wait)
    free = [each for each in agents if each.is_live and not each.is_busy]
    # By chance, or an agent that is unable could be chosen for ever.
    return crews_for(plans, random.sample(free, len(free)))


@contextlib.contextmanager
def relay_for(cache: Cache, plans: Sequence[Plan], progress: Progress) -> Iterator["Relay | None"]:
    """Take the agents that a group needs, if it needs any, for the block."""
    if not needs_agent(plans):
        yield None
        return
    while True:
        for crew in free_crews(cache, plans):
            with contextlib.ExitStack() as stack:
                ids = [agent.identity.id for agent in crew.agents]
                tasks = {each: task for each in ids if (task := stack.enter_context(cache.agents.employ(each)))}
                if len(tasks) == len(ids):
                    progress.write(f"Agents: {', '.join(agent.identity.name for agent in crew.agents)}\n")
                    holder = stack.enter_context(cache.store.task())
                    yield Relay(
                        cache, crew, tasks, holder, {d for plan in plans for d in plan.build.digests()}, progress
                    )
                    return
        progress.wait_for_agent()
        time.sleep(_RETRY_SECONDS)


class Relay:
    def __init__(
        self, cache: Cache, crew: Crew, tasks: Mapping[str, str], holder: str, sources: set[str], progress: Progress
    ) -> None:
        """`tasks` has the task's id for each agent. `holder` holds blobs. The job holds its `sources`."""
        self.crew = crew
        self.budgeted_heap: int | None = None
        """What a memory budget allows an agent's process."""
        self._cache = cache
        self._tasks = tasks
        self._holder = holder
        self._sources = sources
        self._progress = progress
        self._held: set[str] = set()
        self._digests: dict[tuple[int, int, int], str] = {}

    def serve(self, folder: Path, check: Callable[[], None]) -> None:
        """Answer the call that the step in `folder` has left, if it has. Raises `AgentFault`, or what `check` does."""
        file = folder / agent_calls.CALL_FILE
        if not file.exists():
            return
        asked: agent_calls.Call = json.loads(file.read_bytes())
        file.unlink()
        role = self.crew.compiler if "compilation" in asked else self.crew.runner
        if role is None:
            raise RuntimeError("a step called an agent that its task does not have")
        paths = {name: file_within(folder, folder, path) for name, path in asked["files"].items()}
        output_folder = file_within(folder, folder, asked["output_folder"])
        call_id, identity = secrets.token_hex(8), role.agent.identity
        url = f"/v1/agents/{identity.id}/calls/{call_id}/files"
        files = [
            File(name=name, size=paths[name].stat().st_size, sha256=digest, url=f"{url}/{digest}")
            for name, digest in self._store(paths, folder).items()
        ]
        # A budget is for building. On the device that the result is for, it loads as it would for an application.
        memory = None if role.run and "compilation" not in asked else self.budgeted_heap
        call = Call.model_validate({**asked, "id": call_id, "device": role.device, "files": files, "memory": memory})
        try:
            answer = self._exchange(role, call, check)
            if answer.outcome not in ("done", "error"):
                self._progress.write(answer.log)
                if answer.outcome == "unable":
                    self._lose(role, f"cannot do the work: {answer.detail.rstrip('.')}")
                raise AgentFault(identity.name, answer)
            self._fetch(role, answer, output_folder)
        finally:
            with contextlib.suppress(Outage, OSError):  # the holds then lapse
                self._cache.agents.release_uploads(call_id)
        partial = folder / f"{agent_calls.ANSWER_FILE}.partial"
        partial.write_text(answer.model_dump_json())
        partial.replace(folder / agent_calls.ANSWER_FILE)

    def _store(self, paths: Mapping[str, Path], folder: Path) -> dict[str, str]:
        """Put a call's files into the store in place of the last one's, and return their digests by name."""
        cache, digests = self._cache, {name: self._digest(path) for name, path in paths.items()}
        wanted = set(digests.values()) - self._sources
        if new := wanted - self._held:
            cache.store.hold(cache.namespace, self._holder, new)
        for name, digest in digests.items():
            if digest in new and cache.files.find_damage(digest):
                # A copy, since the store takes its file over, and the step may write to its own again.
                cache.files.put(self._holder, {digest: shutil.copyfile(paths[name], folder / "outgoing")})
                (folder / "outgoing").unlink(missing_ok=True)
        if unneeded := self._held - wanted:
            with cache.store.database.write(durable=False) as connection:
                holds.release(connection, cache.namespace, holds.TASK + self._holder, unneeded)
        self._held = wanted
        return digests

    def _digest(self, path: Path) -> str:
        if path.name in self._sources:
            return path.name
        if (stamp := _stamp(path)) not in self._digests:
            self._digests[stamp] = sha256_of_chunks(Payload(path).chunks())
        return self._digests[stamp]

    def _exchange(self, role: Role, call: Call, check: Callable[[], None]) -> Answer:
        agents, agent_id = self._cache.agents, role.agent.identity.id
        agents.post(agent_id, self._tasks[agent_id], call)
        posted_at = time.monotonic()
        while True:
            time.sleep(min(_POLL_SECONDS + (time.monotonic() - posted_at) / 10, _RETRY_SECONDS))
            check()
            with contextlib.suppress(Outage):  # the agent's work goes on meanwhile
                state = agents.state_of(agent_id, call.id)
                if state.answer:
                    return state.answer
                if not state.is_open:
                    self._lose(role, "has stopped, or has been silent for too long (agent_timeout)")

    def _fetch(self, role: Role, answer: Answer, folder: Path) -> None:
        """Put the answer's files into `folder`. They stay in the store, since the next call may name them."""
        cache = self._cache
        if answer.files:
            cache.store.hold(cache.namespace, self._holder, set(answer.files.values()))
            self._held.update(answer.files.values())
        for name, digest in answer.files.items():
            (folder / name).unlink(missing_ok=True)
            if not cache.files.fetch(digest, folder / name):
                self._lose(role, "sent a file that the store has since lost")

    def _lose(self, role: Role, how: str) -> NoReturn:
        self._progress.lose_agent(Problem("no_worker", f"The agent {role.agent.identity.name!r} {how}."))


def _stamp(path: Path) -> tuple[int, int, int]:
    found = path.stat()
    return found.st_ino, found.st_size, found.st_mtime_ns
