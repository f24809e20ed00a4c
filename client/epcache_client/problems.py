"""Every way in which epcache refuses or fails, as an RFC 9457 problem."""

import copy
from collections.abc import Iterable, Mapping
from http import HTTPStatus
from typing import Any

_CODES_BY_STATUS = {
    400: "invalid_request digest_mismatch invalid_archive incomplete_upload unknown_target unknown_toolchain",
    401: "unauthorized",
    403: "forbidden forbidden_origin",
    404: "not_found",
    405: "method_not_allowed",
    409: "missing_uploads cancelled job_finished pinned version_exists",
    410: "disproved",
    413: "too_large",
    416: "bad_range",
    429: "rate_limited queue_full",
    500: "internal_error",
    502: "not_epcache upstream_refused",
    503: "unavailable no_worker slow_server",
    507: "disk_full",
}
_STATUS = {code: status for status, codes in _CODES_BY_STATUS.items() for code in codes.split()}
_MODEL_AT_FAULT = 422
_MAX_LISTED = 40


class Problem(Exception):
    """`code` is stable, `detail` names the cause and the way out, and `extra` joins them in the document."""

    def __init__(self, code: str, detail: str, **extra: Any) -> None:
        super().__init__(code, detail)
        self.code = code
        self.detail = detail
        self.extra = extra
        self.status = _STATUS.get(code, _MODEL_AT_FAULT)

    def __str__(self) -> str:
        return self.detail

    def document(self) -> dict[str, Any]:
        standard = {"type": "about:blank", "title": HTTPStatus(self.status).phrase, "status": self.status}
        return {**standard, "code": self.code, "detail": self.detail, **self.extra}

    @classmethod
    def from_document(cls, document: Mapping[str, Any]) -> "Problem":
        problem = cls(**{key: value for key, value in document.items() if key not in ("type", "title", "status")})
        problem.status = HTTPStatus(document.get("status", problem.status)).value  # a newer server has more codes
        return problem


def as_problem(error: Exception) -> Problem:
    """What an application is told of `error`.

    It is always a new object, with no traceback. Frames would hold the application's session in a cycle, so that it
    kept its memory until a collection, which in a forked child hangs in ONNX Runtime's destructor.
    """
    if isinstance(error, Problem):
        return copy.copy(error)
    if isinstance(error, OSError):
        return Problem("local_cache_failed", f"A local file cannot be used: {error}.")
    return Problem("internal_error", f"The client failed in a way that it did not expect: {error!r}.")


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
