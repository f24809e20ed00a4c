"""Log one line for each record, with the ids of its request and job."""

import logging
from collections.abc import Mapping
from contextvars import ContextVar
from types import MappingProxyType

from epcache_client.log_lines import log_to_stderr

_context_ids: ContextVar[Mapping[str, str]] = ContextVar("about", default=MappingProxyType({}))


def set_context(**ids: str) -> None:
    """Add `ids` to every later record of this task or thread, including an error that the caller logs."""
    _context_ids.set(ids)


def configure(log_format: str | None) -> None:
    """Send logs to stderr as "json" or "text". By default, a terminal gets text and anything else JSON."""
    handler = log_to_stderr(log_format, _context_ids.get)
    # DBOS adds a handler of its own to a logger that has none.
    logging.getLogger("dbos").handlers = [handler]
    logging.getLogger("dbos").propagate = False
