"""Every way in which the service refuses or fails, as an RFC 9457 problem."""

import errno
from collections.abc import Iterable, Mapping
from http import HTTPStatus
from typing import Any

from ep_context import ModelError

_CODES_BY_STATUS = {
    400: "invalid_request digest_mismatch invalid_archive incomplete_upload unknown_target unknown_toolchain",
    401: "unauthorized",
    403: "forbidden forbidden_origin",
    404: "not_found",
    405: "method_not_allowed",
    409: "missing_uploads cancelled job_finished pinned",
    413: "too_large",
    416: "bad_range",
    429: "rate_limited queue_full",
    500: "internal_error",
    502: "not_epcache",
    503: "unavailable no_worker",
    507: "disk_full",
}
_STATUS = {code: status for status, codes in _CODES_BY_STATUS.items() for code in codes.split()}
_MODEL_AT_FAULT = 422
_MAX_LISTED = 40


class Problem(Exception):
    """`code` is stable, `detail` names the cause and the way out, and `extra` joins them in the document."""

    def __init__(self, code: str, detail: str, **extra: Any) -> None:
        super().__init__(detail)
        self.code = code
        self.detail = detail
        self.extra = extra

    @property
    def status(self) -> int:
        return _STATUS.get(self.code, _MODEL_AT_FAULT)

    def document(self) -> dict[str, Any]:
        standard = {"type": "about:blank", "title": HTTPStatus(self.status).phrase, "status": self.status}
        return {**standard, "code": self.code, "detail": self.detail, **self.extra}

    @classmethod
    def from_document(cls, document: Mapping[str, Any]) -> "Problem":
        return cls(**{key: value for key, value in document.items() if key not in ("type", "title", "status")})


class Outage(Problem):
    """The database or the object store cannot be reached. Work waits for it instead of failing."""

    def __init__(self, what: str) -> None:
        super().__init__("unavailable", f"{what} cannot be reached. Try again shortly.")


def as_problem(error: Exception) -> Problem:
    if isinstance(error, Problem):
        return error
    if isinstance(error, ModelError):
        return Problem(error.code, error.detail)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return Problem("disk_full", "The disk is full. Make room, and try again.")
    return Problem("internal_error", "epcache failed in a way that it did not expect. The server's log has the cause.")


def invalid(errors: Iterable[Mapping[str, Any]], what: str = "request", code: str = "invalid_request") -> Problem:
    """Pydantic's list of errors as one sentence."""
    causes = []
    for error in errors:
        where = ".".join(str(part) for part in error["loc"])
        message = "there is no such field" if error["type"] == "extra_forbidden" else error["msg"]
        causes.append(f"{where}: " * bool(where) + message.removeprefix("Value error, "))
    return Problem(code, f"The {what} is not valid. {'; '.join(causes[:_MAX_LISTED])}.")


def listing(names: Iterable[str]) -> str:
    quoted = [repr(name) for name in names]
    return ", ".join(quoted[:_MAX_LISTED] + ["…"] * (len(quoted) > _MAX_LISTED)) or "none"
