"""Every way in which epcache refuses or fails, as an RFC 9457 problem."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple, cast

# fmt: off
Code = Literal[
    "already_compiled", "ambiguous_model", "bad_range", "budget_too_small", "bundle_failed", "cancelled",
    "cannot_embed", "cannot_pad", "cannot_share", "compile_failed", "compiler_crashed", "digest_mismatch",
    "disk_full", "disproved", "dynamic_shape", "forbidden", "forbidden_origin", "incomplete_upload", "install_failed",
    "internal_error", "interrupted", "invalid_archive", "invalid_bundle", "invalid_lock", "invalid_matrix",
    "invalid_calibration", "unsupported_decoder", "max_error_exceeded",
    "invalid_model", "invalid_request", "invalid_samples", "invalid_settings", "invalid_shape", "invalid_weights",
    "job_finished", "load_failed", "local_cache_failed", "lock_unmet", "matrix_failed", "method_not_allowed",
    "missing_blob", "missing_uploads", "missing_weights", "newer_store", "no_fit", "no_model", "no_worker",
    "nodes_on_cpu", "not_built", "not_compiled", "not_epcache", "not_found", "not_waited_for", "nothing_compiled",
    "option_not_allowed", "out_of_memory", "output_mismatch", "pinned", "queue_full", "rate_limited", "slow_server",
    "target_unavailable", "timeout", "too_large", "unauthorized", "unavailable", "unknown_dimension", "unknown_input",
    "unknown_node", "unknown_operator", "unknown_target", "unknown_toolchain", "unproven", "unsafe_path",
    "unsupported_precision", "upstream_refused", "version_exists", "workers_changed",
]
# fmt: on


class Meaning(NamedTuple):
    """What a code tells the caller."""

    status: int
    is_transient: bool = False
    """The same request can succeed later, with nothing changed by the caller."""
    is_rejection: bool = False
    """The model cannot be built as it was asked for, though it may be for another target."""


_CODES_BY_MEANING = {
    Meaning(400): "invalid_request invalid_archive unknown_target unknown_toolchain",
    Meaning(400, is_transient=True): "digest_mismatch incomplete_upload",
    Meaning(401): "unauthorized",
    Meaning(403): "forbidden forbidden_origin",
    Meaning(404): "not_found",
    Meaning(405): "method_not_allowed",
    Meaning(409): "missing_uploads cancelled job_finished pinned version_exists lock_unmet not_built",
    Meaning(409, is_transient=True): "workers_changed",
    Meaning(410): "disproved",
    Meaning(413): "too_large",
    Meaning(416): "bad_range",
    Meaning(422, is_rejection=True): (
        "invalid_model already_compiled not_compiled unknown_operator no_model ambiguous_model missing_weights "
        "invalid_weights missing_blob unsafe_path unknown_dimension unknown_input unknown_node invalid_shape "
        "dynamic_shape target_unavailable unsupported_precision option_not_allowed cannot_embed cannot_share "
        "cannot_pad budget_too_small nothing_compiled nodes_on_cpu compile_failed compiler_crashed "
        "out_of_memory load_failed output_mismatch invalid_samples unproven no_fit matrix_failed invalid_bundle "
        "bundle_failed invalid_calibration max_error_exceeded unsupported_decoder"
    ),
    Meaning(422): "invalid_settings invalid_matrix invalid_lock install_failed newer_store local_cache_failed",
    Meaning(422, is_transient=True): "timeout not_waited_for",
    Meaning(429, is_transient=True): "rate_limited queue_full",
    Meaning(500): "internal_error",
    Meaning(502): "not_epcache upstream_refused",
    Meaning(503, is_transient=True): "unavailable no_worker interrupted slow_server",
    Meaning(507, is_transient=True): "disk_full",
}
MEANINGS = {code: meaning for meaning, codes in _CODES_BY_MEANING.items() for code in codes.split()}
_MAX_LISTED = 40


class Problem(Exception):
    """An error with a stable `code`, and a `detail` that names the cause and the way out.

    `extra` joins them in the document. `status` is the HTTP status, and `is_transient` says whether the same request
    can succeed later. A code that is not in the closed set is a fault of epcache's, and so has the status 500.
    """

    def __init__(self, code: Code, detail: str, **extra: Any) -> None:
        super().__init__(code, detail)
        self.code = code
        self.detail = detail
        self.extra = extra
        self.status, self.is_transient, self.is_rejection = MEANINGS.get(code, MEANINGS["internal_error"])

    def __str__(self) -> str:
        return self.detail

    def document(self) -> dict[str, Any]:
        """Return the RFC 9457 document."""
        from http import HTTPStatus  # not at the top, since a start from the local cache would pay for it

        standard = {"type": "about:blank", "title": HTTPStatus(self.status).phrase, "status": self.status}
        return {**standard, "code": self.code, "detail": self.detail, "transient": self.is_transient, **self.extra}

    @classmethod
    def from_document(cls, document: Mapping[str, Any]) -> "Problem":
        """Return the problem that a document describes. A newer server's codes mean what their documents say."""
        from http import HTTPStatus

        derived = ("type", "title", "status", "transient")
        problem = cls(**{key: value for key, value in document.items() if key not in derived})
        problem.status = HTTPStatus(document.get("status", problem.status)).value
        if problem.code not in MEANINGS:
            problem.is_transient = bool(document.get("transient"))
            problem.is_rejection = problem.status == HTTPStatus.UNPROCESSABLE_ENTITY and not problem.is_transient
        return problem


class ModelError(Problem):
    """A model, or what was asked of it, is at fault.

    `code` is stable and meant for programs. `detail` names the cause and the way out.
    """

    def __init__(self, code: str, detail: str) -> None:
        super().__init__(cast(Code, code), detail)  # a test holds the library's codes against the set


def as_problem(error: Exception) -> Problem:
    """Return what an application is told of `error`.

    It is always a new object, with no traceback. Frames would hold the application's session in a cycle, so that it
    kept its memory until a collection, which in a forked child hangs in ONNX Runtime's destructor.
    """
    if isinstance(error, Problem):
        return copy.copy(error)
    if isinstance(error, OSError):
        return Problem("local_cache_failed", f"A local file cannot be used: {error}.")
    return Problem("internal_error", f"The client failed in a way that it did not expect: {error!r}.")


def causes_of(problem: Problem) -> set[str]:
    """Return a problem's code or, for a bundle, the codes of the models that failed."""
    failures = problem.extra.get("failures", []) if problem.code == "bundle_failed" else []
    return {each["code"] for each in failures} or {problem.code}


def fault_in(problem: Problem, provider: str | None = None) -> str | None:
    """Return what a problem shows that this provider, or any, would get wrong if it compiled the source."""
    known = [each["detail"] for each in problem.extra.get("faults", []) if provider in (None, each["provider"])]
    return problem.detail if causes_of(problem) & {"disproved", "output_mismatch"} else next(iter(known), None)


def invalid(errors: Iterable[Mapping[str, Any]], what: str = "request", code: Code = "invalid_request") -> Problem:
    """Return a problem that gives pydantic's list of errors about `what` as one sentence."""
    causes = []
    for error in errors:
        where = ".".join(str(part) for part in error["loc"])
        message = "there is no such field" if error["type"] == "extra_forbidden" else error["msg"]
        causes.append(f"{where}: " * bool(where) + message.removeprefix("Value error, "))
    return Problem(code, f"The {what} is not valid. {'; '.join(causes[:_MAX_LISTED])}.")


def listing(names: Iterable[str]) -> str:
    """Return the names quoted and joined for a message, cut short if there are many."""
    quoted = [repr(name) for name in names]
    return ", ".join(quoted[:_MAX_LISTED] + ["…"] * (len(quoted) > _MAX_LISTED)) or "none"
