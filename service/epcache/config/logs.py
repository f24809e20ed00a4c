"""Log one line for each record, with its namespace and the ids of its request and job."""

import logging
from contextvars import ContextVar

from epcache_client.cli.log_lines import log_to_stderr

_context_ids: ContextVar[dict[str, str]] = ContextVar("about")


def set_context(**ids: str) -> None:
    """Add `ids` to every later record of this task or thread, including an error that the caller logs."""
    _context_ids.set(ids)


def extend_context(**ids: str) -> None:
    """Add `ids` to the context that was last set, also for the task that set it and handed work to this thread."""
    _context_ids.get({}).update(ids)


def configure(log_format: str | None) -> None:
    """Send logs to stderr as "json" or "text". By default, a terminal gets text and anything else JSON."""
    handler = log_to_stderr(log_format, lambda: _context_ids.get({}))
    # DBOS adds a handler of its own to a logger that has none.
    logging.getLogger("dbos").handlers = [handler]
    logging.getLogger("dbos").propagate = False
