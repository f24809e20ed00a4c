"""One task on an agent: for each call, fetch its files, have the child do the work, and send the answer."""

import contextlib
import functools
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from epcache_base.problems import Problem
from epcache_base.sandbox.policy import Policy
from epcache_client.agent.child import Child, ChildEnded
from epcache_client.agent.settings import AgentSettings
from epcache_client.agent.task_files import TaskFiles
from epcache_client.http import transfers
from epcache_client.http.connection import Connection
from epcache_client.local.downloads import save_files
from epcache_client.protocol.agents import MAX_DETAIL_CHARACTERS, Answer, Call
from epcache_client.protocol.builds import File

_DOWNLOAD_TRIES = 3
_SPARE_BYTES = 1 << 20


class DevicesChanged(Exception):
    """The runtime, a plugin or a driver is no longer the one that was announced."""


def start_child(
    child: Child, settings: AgentSettings, policy: Policy | None, check: Callable[[], None]
) -> tuple[str, str | None]:
    """Have a new child confine itself and load the plugins. Returns their identity, and why it is not confined.

    Raises `ChildEnded`, or `invalid_settings` if it needs a sandbox and cannot have one.
    """
    arguments = {"providers": settings.providers, "policy": policy, "is_required": settings.confinement.is_required}
    reply = child.ask("start", arguments, check)
    if reply["outcome"] == "done":
        return reply["identity"], reply["unconfined"]
    if obstacle := reply.get("unconfined"):
        raise Problem(
            "invalid_settings",
            f"An agent reads its server's models, and so needs the sandbox, but {obstacle}. If all who can send that "
            "server a model are trusted with all that this user can read, say so with EPCACHE_SANDBOX=off.",
        )
    raise ChildEnded("unable", reply.get("detail", "there is too little memory"))


class Task:
    def __init__(self, server: Connection, folder: Path, settings: AgentSettings, identity: str) -> None:
        """`identity` is that of the plugins as they were announced."""
        self._server = server
        self._files = TaskFiles(folder)
        self._settings = settings
        self._identity = identity
        self._child: Child | None = None
        self._process = ""
        self._loaded: object = None
        """What the child has open."""

    def answer(self, call: Call, url: str, check: Callable[[], None]) -> Answer:
        """Do a call, and send the answer to `url`. `check` raises once the call is no longer wanted."""
        self._server.show = lambda _: check()
        try:
            fields = self._work(call, check)
        except ChildEnded as end:
            fields = {"outcome": end.outcome, "detail": end.detail, **self._measured()}
            self._end_child()
        except (OSError, Problem) as error:
            check()
            fields = {"outcome": "unable", "detail": str(error)}
        except BaseException:
            self._end_child()
            raise
        if fields["outcome"] != "unable" and (shortage := self._shortage_of_room(call, fields["outcome"])):
            fields = {"outcome": "unable", "detail": shortage}
        answer = Answer.model_validate({**fields, "detail": self._public(fields.get("detail", ""))})
        paths = {digest: self._files.outputs / name for name, digest in answer.files.items()}
        try:
            self._send(answer, url, paths)
        except (OSError, Problem) as error:  # the worker would otherwise wait for files that never come
            check()
            self._send(answer := Answer(outcome="unable", detail=self._public(str(error))), url, {})
        return answer

    def close(self) -> None:
        """End the child, and delete every file."""
        self._end_child()
        self._files.delete()

    def _work(self, call: Call, check: Callable[[], None]) -> dict[str, Any]:
        model_files = [file for file in call.files if file.name != call.inputs]
        wanted = (call.device, call.options, call.model, [(file.name, file.sha256) for file in model_files])
        if call.process != self._process:
            self._end_child()
        if self._child and self._loaded not in (None, wanted):  # on Windows, a file that is open cannot be moved
            self._loaded = None
            self._child.ask("unload", {}, check)
        weights = [file.sha256 for file in call.files if file.name != call.model] if call.compilation else []
        self._files.lay_out(call.files, weights, self._download)
        child = self._child or self._start_child(call.process, check)
        child.allowed_heap = call.memory

        on_device = {"device": call.device, "options": call.options, "model": str(self._files.inputs / call.model)}
        reply: dict[str, Any] = {"outcome": "done"}
        if how := call.compilation:
            more = {"output": str(self._files.outputs / how.output), "how": how.model_dump()}
            reply = child.ask("compile", on_device | more, check, call.seconds)
        elif self._loaded is None or not call.inputs:
            # To load a model again for a run is the agent's own business, and no part of the run's time.
            reply = child.ask("load", on_device, check, None if call.inputs else call.seconds)
            reply["load_seconds"] = reply["seconds"]
            self._loaded = wanted if reply["outcome"] == "done" else None
        if call.inputs and reply["outcome"] == "done":
            places = {"inputs": str(self._files.inputs / call.inputs), "output_folder": str(self._files.outputs)}
            reply = child.ask("run", places | {"timing_seconds": call.timing_seconds}, check, call.seconds)
        files = self._files.take_outputs() if reply["outcome"] == "done" else {}
        return {**reply, "files": files, **self._measured()}

    def _shortage_of_room(self, call: Call, outcome: str) -> str | None:
        """Say so if the disk may have been full. A compiler reports that as a fault of the model's, or not at all."""
        could_be_missing = call.compilation and outcome in ("error", "crashed")
        needed = _SPARE_BYTES + (sum(file.size for file in call.files) if could_be_missing else 0)
        free = shutil.disk_usage(self._files.root).free
        return f"its disk has only {free >> 20:,} MiB free (--work-dir)" if free < needed else None

    def _start_child(self, process: str, check: Callable[[], None]) -> Child:
        files, settings = self._files, self._settings
        policy = settings.confinement.policy_for(read=[files.inputs], write=[files.outputs, files.temporary])
        self._child, self._process = Child(files.temporary, settings.limits, settings.confinement), process
        try:
            identity, _ = start_child(self._child, settings, policy, check)
        except ChildEnded as end:
            if end.outcome in ("crashed", "killed"):  # it has seen no model, so no node may get the blame
                raise ChildEnded("unable", f"its plugins ended their process as they loaded ({end.detail})") from None
            raise
        except Problem as problem:  # so that the child, which is not confined, is ended
            raise ChildEnded("unable", problem.detail) from None
        if identity != self._identity:
            raise DevicesChanged
        return self._child

    def _end_child(self) -> None:
        if self._child:
            self._child.close()
        self._child = self._loaded = None

    def _measured(self) -> dict[str, Any]:
        if not self._child:
            return {}
        return {"log": self._without_folder(self._child.take_log()), "peak_heap_bytes": self._child.peak_heap}

    def _public(self, detail: str) -> str:
        return self._without_folder(detail)[:MAX_DETAIL_CHARACTERS].encode(errors="replace").decode()

    def _without_folder(self, text: str) -> str:
        """Take out the folder, whose path may have the name of the machine's user."""
        return text.replace(str(self._files.root), "")

    def _download(self, file: File, folder: Path) -> None:
        def save() -> None:
            save_files([file], folder, functools.partial(transfers.download, self._server), self._server.show)

        for _ in range(_DOWNLOAD_TRIES - 1):
            with contextlib.suppress(Problem):
                return save()
        return save()

    def _send(self, answer: Answer, url: str, paths: Mapping[str, Path]) -> None:
        def request() -> None:
            self._server.send("PUT", f"{url}/answer", content=answer.model_dump_json())

        transfers.with_uploads(self._server, request, paths, f"{url}/files")
