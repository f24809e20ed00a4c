"""An agent's life: find the devices, join the server, do what it asks, and leave."""

import contextlib
import functools
import logging
import math
from collections.abc import Callable
from pathlib import Path

from epcache_base.memory import total_memory
from epcache_base.problems import Problem
from epcache_base.sandbox import describe_confinement
from epcache_client.agent import system
from epcache_client.agent.child import Child, ChildEnded, Limits
from epcache_client.agent.contact import Contact, join
from epcache_client.agent.settings import AgentSettings
from epcache_client.agent.task import DevicesChanged, Task, start_child
from epcache_client.agent.task_files import own_folder
from epcache_client.http.connection import Connection
from epcache_client.protocol.agents import Announcement, Call
from epcache_client.protocol.spec import validated
from epcache_client.terminal import silent
from epcache_client.vendors import VENDORS

_DISCOVERY_SECONDS = 600
_TRANSFER_SILENCE_SECONDS = 30
_WAKE_SECONDS = 0.5
"""On Windows, Ctrl+C does not end a wait."""

logger = logging.getLogger("epcache")


class _CallWithdrawn(Exception):
    """The server no longer wants the call that is being worked on."""


def run_agent(settings: AgentSettings) -> None:
    """Work until an exception, such as a signal's. Raises `Problem` if the server refuses the agent or its token."""
    system.bind_children()
    with contextlib.ExitStack() as stack:
        # A transfer is repeated until its call is withdrawn, and the contact repeats its own requests.
        line, transfers = (
            stack.enter_context(contextlib.closing(Connection(settings.server, settings.token, patience, silent)))
            for patience in (0, math.inf)
        )
        transfers.limit_silence(_TRANSFER_SILENCE_SECONDS)
        folder = stack.enter_context(own_folder(settings.work_dir))
        while True:
            announcement, identity = _discover(settings, folder)
            joined = join(line, announcement)
            logger.info("The agent takes tasks", extra={"agent": joined.id, "targets": joined.targets})
            contact = Contact(line, joined)
            new_task = functools.partial(Task, transfers, folder / "task", settings, identity)
            try:
                _serve(contact, new_task)
            except DevicesChanged:
                logger.info("The runtime, a plugin or a driver has changed, so the agent joins again")
            except Problem as problem:
                if problem.code != "not_found":  # it has been away for so long that the server forgot it
                    raise
            finally:
                contact.leave()


def _discover(settings: AgentSettings, folder: Path) -> tuple[Announcement, str]:
    """Return what the machine has, and the identity of its plugins. Raises `target_unavailable` if it has nothing."""
    limits, policy = Limits(total_memory(), _DISCOVERY_SECONDS), settings.confinement.policy_for([], [folder])
    with contextlib.closing(Child(folder, limits, settings.confinement)) as child:
        try:
            identity, unconfined = start_child(child, settings, policy, lambda: None)
            found = child.ask("describe", {}, lambda: None)
            if found["outcome"] != "done":
                raise ChildEnded(found["outcome"], found.get("detail", ""))
        except ChildEnded as end:
            detail = f"The devices cannot be listed: {(end.detail or end.outcome).rstrip('.')}."
            raise Problem("target_unavailable", detail, log=child.take_log()) from None
    if unconfined:
        logger.warning("The sandbox is off, so compilers can read all that this user can: %s", unconfined)
    else:
        logger.info("Compilers are %s", describe_confinement())
    for error in found["plugin_errors"]:
        logger.warning(error)
    own = {"name": settings.name, "cpu": system.cpu_name(), "memory": settings.limits.memory}
    announcement = validated(Announcement, found | own | {"targets": settings.targets})
    if not announcement.devices:
        packages = " ".join(f"{each.distribution}: {each.needs}" for each in VENDORS.values())
        way_out = f"Name a plugin with --provider, or install one. {packages}"
        raise Problem("target_unavailable", f"No execution provider has a device on this machine. {way_out}")
    return announcement, identity


def _serve(contact: Contact, new_task: Callable[[], Task]) -> None:
    """Do each task in turn. Raises the contact's refusal."""
    while not contact.refusal:
        if task_id := contact.assignment.task:
            logger.info("Task started", extra={"task": task_id})
            with contextlib.closing(new_task()) as task:
                _do_task(contact, task_id, task)
            logger.info("Task ended", extra={"task": task_id})
        else:
            _wait(contact)
    raise contact.refusal


def _do_task(contact: Contact, task_id: str, task: Task) -> None:
    last_call = None
    while (assignment := contact.assignment).task == task_id:
        if assignment.call and assignment.call.id != last_call:
            last_call = assignment.call.id
            _do_call(contact, task, assignment.call)
        else:
            _wait(contact)


def _do_call(contact: Contact, task: Task, call: Call) -> None:
    def check() -> None:
        wanted = contact.assignment.call
        if not (wanted and wanted.id == call.id):
            raise _CallWithdrawn

    try:
        answer = task.answer(call, f"{contact.url}/calls/{call.id}", check)
    except _CallWithdrawn:
        return
    except Problem as problem:
        logger.warning("The answer was not taken: %s", problem.detail)
        return
    if answer.outcome not in ("done", "error"):
        logger.warning("The work ended early", extra={"outcome": answer.outcome, "detail": answer.detail})


def _wait(contact: Contact) -> None:
    if contact.changed.wait(_WAKE_SECONDS):
        contact.changed.clear()
