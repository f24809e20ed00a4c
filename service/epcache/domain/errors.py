"""The service's own failures as problems."""

import errno

from epcache_base.problems import Problem


class Outage(Problem):
    """The database or the object store cannot be reached. Work waits for it instead of failing."""

    def __init__(self, what: str) -> None:
        super().__init__("unavailable", f"{what} cannot be reached. Try again shortly.")


def as_problem(error: Exception) -> Problem:
    """Return the problem that a caller is told of `error`. One that was not expected is an `internal_error`."""
    if isinstance(error, Problem):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return Problem("disk_full", "The disk is full. Make room, and try again.")
    return Problem("internal_error", "epcache failed in a way that it did not expect. The server's log has the cause.")
