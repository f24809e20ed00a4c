"""The one place where errors become HTTP."""

import errno
import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from epcache.api.context import Subject
from epcache.domain.errors import Outage, as_problem
from epcache_base.problems import Code, Problem, invalid
from epcache_client.protocol.builds import ProblemDocument

MEDIA_TYPE = "application/problem+json"
DOCUMENTED: dict[int | str, dict[str, Any]] = {
    status: {"description": description, "content": {MEDIA_TYPE: {"schema": ProblemDocument.model_json_schema()}}}
    for status, description in {
        "4XX": "The request or the model is at fault; `code` says how.",
        "5XX": "The server cannot do it now.",
    }.items()
}
_ROUTING_CODES: dict[int, Code] = {404: "not_found", 405: "method_not_allowed"}
_OCI_CODES = {401: "UNAUTHORIZED", 403: "DENIED", 429: "TOOMANYREQUESTS"}
_MAX_HEADER_LENGTH = 2000


def respond(problem: Problem, headers: Mapping[str, str] | None = None) -> Response:
    """Return a problem as a response, with the headers that its status calls for."""
    headers = {**_headers_for(problem), **(headers or {})}
    return Response(json.dumps(problem.document()) + "\n", problem.status, headers, MEDIA_TYPE)


def _respond_to(request: Request, problem: Problem, headers: Mapping[str, str] | None = None) -> Response:
    """Return a problem in the terms of the protocol that the request speaks."""
    path = request.scope["path"]
    if not path.startswith(("/hf/", "/v2/")):
        return respond(problem, headers)
    if problem.code == "not_built":  # with any other status, the Hub's client would use a copy that may be disproved
        problem.status = 404
    if path.startswith("/hf/"):
        # The answer to HEAD has no body.
        own = {"X-Error-Message": problem.detail.encode("unicode_escape").decode()[:_MAX_HEADER_LENGTH].strip()}
        if problem.status == 404:
            own["X-Error-Code"] = "EntryNotFound" if "path" in problem.extra else "RevisionNotFound"
        return respond(problem, {**own, **(headers or {})})
    missing = "BLOB_UNKNOWN" if path.split("/")[-2] == "blobs" else "MANIFEST_UNKNOWN"
    error = {"code": missing if problem.status == 404 else _OCI_CODES.get(problem.status, "UNSUPPORTED")}
    own = {**_headers_for(problem), **(headers or {})}
    if problem.status == 401:
        own["WWW-Authenticate"] = 'Basic realm="epcache"'
        problem.detail += " To log in to a registry, give any user name, and the token as the password."
    return JSONResponse({"errors": [error | {"message": problem.detail}]}, problem.status, own)


def _headers_for(problem: Problem) -> dict[str, str]:
    standard = {"Retry-After": str(problem.extra.get("retry_after", 5))} if problem.status in (429, 503) else {}
    standard |= {"WWW-Authenticate": "Bearer"} if problem.status == 401 else {}
    # A proxy may keep these by default, but a compile or a repair brings the address back.
    return standard | ({"Cache-Control": "no-store"} if problem.status in (404, 410) else {})


def out_of_descriptors() -> Problem:
    """Return the problem of a server that can open no more files or connections."""
    return Problem("unavailable", "The server has too many files and connections open. Try again shortly.")


def install(app: FastAPI) -> None:
    """Have every error of `app` answered as a problem document."""
    for kind in (Problem, RequestValidationError, HTTPException, OSError, Exception):
        app.add_exception_handler(kind, _handle)


def _field_of(location: Sequence[str | int]) -> Sequence[str | int]:
    """Drop `body` or `query` from an error's location, and the tag of a body that is one of several kinds."""
    return location[2:] if location[1:2] in (("(model)",), ("(bundle)",)) else location[1:]


async def _handle(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        detail = f"{error.detail}: {request.method} {request.scope['path']!r}. /docs describes the routes."
        problem = Problem(_ROUTING_CODES.get(error.status_code, "invalid_request"), detail)
        return _respond_to(request, problem, error.headers)
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
        return respond(out_of_descriptors())
    subject: Subject | None = getattr(request.state, "subject", None)
    problem = as_problem(error)
    if isinstance(error, RequestValidationError):
        problem = invalid({**each, "loc": _field_of(each["loc"])} for each in error.errors())
        if subject:
            subject.is_invalid(error.body)
    if problem.code == "internal_error" and isinstance(error, OSError):  # the server logs all other kinds itself
        logging.getLogger("epcache").error("The request failed", exc_info=error)
    if subject and not isinstance(problem, Outage):  # every thread may be waiting then
        await run_in_threadpool(subject.add_faults, problem)
    return _respond_to(request, problem)
