"""The one place where errors become HTTP."""

import errno
import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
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


def respond(problem: Problem, headers: Mapping[str, str] | None = None) -> Response:
    """Return a problem as a response, with the headers that its status calls for."""
    standard = {"Retry-After": str(problem.extra.get("retry_after", 5))} if problem.status in (429, 503) else {}
    standard |= {"WWW-Authenticate": "Bearer"} if problem.status == 401 else {}
    # A proxy may keep these by default, but a compile or a repair brings the address back.
    standard |= {"Cache-Control": "no-store"} if problem.status in (404, 410) else {}
    return Response(json.dumps(problem.document()) + "\n", problem.status, {**standard, **(headers or {})}, MEDIA_TYPE)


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
        return respond(Problem(_ROUTING_CODES.get(error.status_code, "invalid_request"), detail), error.headers)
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
    return respond(problem)
