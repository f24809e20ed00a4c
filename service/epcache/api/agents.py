"""Routes for agents. Each needs a token of the scope `agent`, and reaches only that token's agents and their calls."""

import asyncio
import time
from typing import Annotated

from fastapi import APIRouter, Path, Request, Response
from fastapi.concurrency import run_in_threadpool

from epcache.api.context import AsAgent
from epcache.api.request_bodies import JsonRoute
from epcache.api.responses import OCTETS, download_response
from epcache.api.uploads import FILE_BODY, FileDigest, store_upload
from epcache.domain.agents import equipment_of
from epcache.domain.downloads import blob_download
from epcache.store.namespace.agents import owner_of
from epcache.store.namespace.cache import missing_uploads
from epcache.uploads.assembly import assemble
from epcache.uploads.spool import UploadLimits
from epcache_base.problems import Problem
from epcache_client.protocol.agents import Announcement, Answer, Assignment, Joined, Progress
from epcache_client.protocol.builds import Parts, Uploaded

router = APIRouter(prefix="/v1/agents", tags=["agents"])
json_router = APIRouter(prefix="/v1/agents", tags=["agents"], route_class=JsonRoute)
Id = Annotated[str, Path(pattern="^[0-9a-f]{16}$")]

_FILE = "/{agent_id}/calls/{call_id}/files/{sha256}"
_BUSY_PAUSE_SECONDS, _IDLE_PAUSE_SECONDS = 0.01, 0.5
_LONGEST_POLL_SECONDS = 15


@json_router.post("", status_code=201)
def join_as_agent(announcement: Announcement, server: AsAgent) -> Joined:
    """Announce an agent's devices, whose targets the token's namespace then has."""
    equipment = equipment_of(announcement)
    agent_id = server.cache.agents.join(server.caller.name, equipment)
    return Joined(id=agent_id, targets=list(equipment.offers), silence_seconds=server.cache.settings.agent_timeout)


@router.delete("/{agent_id}", status_code=204)
def leave_as_agent(agent_id: Id, server: AsAgent) -> None:
    """Stop being an agent. Its task goes to another at once."""
    server.cache.agents.hear_from(agent_id, server.caller.name, has_left=True)


@json_router.post("/{agent_id}/poll")
async def poll_for_call(agent_id: Id, known: Progress, server: AsAgent) -> Assignment:
    """Show that an agent is alive, and wait for a few seconds until it has another task or call than it knows of."""
    agents, token = server.cache.agents, server.caller.name
    await run_in_threadpool(agents.hear_from, agent_id, token)
    started, limit = time.monotonic(), min(server.cache.settings.agent_timeout / 4, _LONGEST_POLL_SECONDS)
    while True:
        found = await run_in_threadpool(agents.assignment, agent_id, token)
        is_news = Progress(task=found.task, call=found.call.id if found.call else None) != known
        waited = time.monotonic() - started
        if is_news or waited >= limit:
            return found
        if server.state.lifecycle.must_end_streams():
            raise Problem("unavailable", "The server is stopping.")
        # Most calls are short, and the next one follows at once.
        await asyncio.sleep(
            min(_BUSY_PAUSE_SECONDS + waited / 20, _IDLE_PAUSE_SECONDS) if found.task else _IDLE_PAUSE_SECONDS
        )


@router.get(_FILE, response_class=Response, responses={200: {"content": {OCTETS: {}}}})
def download_for_call(agent_id: Id, call_id: Id, sha256: FileDigest, request: Request, server: AsAgent) -> Response:
    """Download a file that the agent's call names, whole or by range."""
    call = server.cache.agents.open_call(agent_id, server.caller.name, call_id)
    file = next((each for each in call.files if each.sha256 == sha256), None)
    if file is None:
        raise Problem("not_found", "The call has no file with this digest.")
    # A presigned address would outlast the call.
    return download_response(request, server, blob_download(file), file.name, OCTETS, redirect=False)


@router.put(_FILE, status_code=201, openapi_extra=FILE_BODY)
async def upload_for_call(agent_id: Id, call_id: Id, sha256: FileDigest, request: Request, server: AsAgent) -> Uploaded:
    """Store a file of the answer, or a part of one. All of a call's count as one upload for the limits."""
    sent = await run_in_threadpool(_sent_for, server, agent_id, call_id)
    limits = UploadLimits(server.cache.settings, "The answer")
    limits.charge(sum(size for digest, size in sent.items() if digest != sha256), len(sent))
    return await store_upload(request, server.cache, sha256, owner_of(call_id), limits)


@json_router.post(_FILE, status_code=201)
def join_parts_for_call(agent_id: Id, call_id: Id, sha256: FileDigest, parts: Parts, server: AsAgent) -> Uploaded:
    """Make a file of the answer from its parts. `missing_uploads` lists those still to send."""
    sent = _sent_for(server, agent_id, call_id)
    if sha256 not in sent:
        _require_sent(sent, parts.parts)
        others = sum(size for digest, size in sent.items() if digest not in parts.parts)
        UploadLimits(server.cache.settings, "The answer").charge(others + sum(sent[part] for part in parts.parts))
        sent[sha256] = assemble(server.cache, sha256, parts.parts, owner_of(call_id))
    return Uploaded(sha256=sha256, size=sent[sha256])


@json_router.put("/{agent_id}/calls/{call_id}/answer", status_code=204)
def answer_call(agent_id: Id, call_id: Id, answer: Answer, server: AsAgent) -> None:
    """Answer a call. `missing_uploads` lists the files still to send. A late or a second answer gets 404."""
    _require_sent(_sent_for(server, agent_id, call_id), list(answer.files.values()))
    server.cache.agents.answer(agent_id, call_id, answer)


def _sent_for(server: AsAgent, agent_id: str, call_id: str) -> dict[str, int]:
    server.cache.agents.open_call(agent_id, server.caller.name, call_id)
    return server.cache.agents.uploads_of(call_id)


def _require_sent(sent: dict[str, int], digests: list[str]) -> None:
    """Count only what was sent for this call. By naming any other stored file, an agent could have it sent back."""
    if missing := [digest for digest in dict.fromkeys(digests) if digest not in sent]:
        raise missing_uploads(missing)
