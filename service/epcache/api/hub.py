"""The part of the Hugging Face Hub's protocol that its clients download by. A revision is `TAG--TARGET`."""

import posixpath
import re
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response

from epcache.api.context import AsDevice
from epcache.api.snapshots import file_response, find_snapshot
from epcache_base.digests import digest_of
from epcache_base.problems import Problem, listing

router = APIRouter(prefix="/hf", include_in_schema=False)

# A name may hold the protocol's own words, so the first that a real revision follows ends it. Only a miss has none.
_REVISIONS = (r"[0-9a-f]{40}|[^/]+--[^/]+", r"[^/]+")
_ABOUT = [rf"(?P<name>.+?)/(?P<view>revision|tree)/(?P<revision>{each})(/(?P<folder>.*))?" for each in _REVISIONS]
_ABOUT.append(r"(?P<name>.+)(?P<view>)(?P<revision>)")
_FILE = [rf"(?P<name>.+?)/resolve/(?P<revision>{each})/(?P<path>.+)" for each in _REVISIONS]


@router.get("/api/models/{address:path}", response_model=None)
def describe(address: str, server: AsDevice, recursive: bool = False) -> dict[str, Any] | list[dict[str, Any]]:
    """Say which commit a revision is at, or list its files."""
    asked = _parsed(address, _ABOUT)
    snapshot = find_snapshot(server, asked["name"], asked["revision"] or "main")
    if asked["view"] != "tree":
        siblings = [{"rfilename": path, "size": file.size} for path, file in snapshot.files.items()]
        commit = server.snapshots.note_commit(snapshot)
        return {"id": asked["name"], "sha": commit, "private": True, "siblings": siblings}
    prefix, entries = posixpath.join(asked["folder"] or "", ""), dict[str, dict[str, Any]]()
    for path, file in snapshot.files.items():
        if path.startswith(prefix):
            first, slash, _ = path.removeprefix(prefix).partition("/")
            if slash and not recursive:
                entries[prefix + first] = {"type": "directory", "size": 0, "oid": digest_of([snapshot.commit, first])}
            else:
                # Only a large file's entry can say that its id is a SHA-256.
                large = {"oid": file.etag, "size": file.size, "pointerSize": 0}
                entries[path] = {"type": "file", "size": file.size, "oid": file.etag, "lfs": large}
    return [{"path": path, **entry} for path, entry in entries.items()]


@router.api_route("/{address:path}", methods=["GET", "HEAD"])
def download(address: str, request: Request, server: AsDevice) -> Response:
    """Send one file of a revision."""
    asked = _parsed(address, _FILE)
    snapshot, path = find_snapshot(server, asked["name"], asked["revision"]), asked["path"]
    if path not in snapshot.files:
        detail = f"{asked['name']} at {asked['revision']} has no file {path!r}, only {listing(snapshot.files)}."
        raise Problem("not_found", detail, path=path)
    hit = snapshot if path == snapshot.first_model else None
    commit = server.snapshots.note_commit(snapshot)
    response = file_response(request, server, snapshot.files[path], path, hit)
    response.headers["X-Repo-Commit"] = commit
    return response


def _parsed(address: str, patterns: list[str]) -> re.Match[str]:
    for pattern in patterns:
        if found := re.fullmatch(pattern, address):
            return found
    raise HTTPException(404)
