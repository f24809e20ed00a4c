"""Log one line for each record, with the ids of its request and job."""

import json
import logging
import sys
from collections.abc import Mapping
from contextvars import ContextVar
from datetime import UTC, datetime
from types import MappingProxyType

_context_ids: ContextVar[Mapping[str, str]] = ContextVar("about", default=MappingProxyType({}))
_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}


def set_context(**ids: str) -> None:
    """Add `ids` to every later record of this task or thread, including an error that the caller logs."""
    _context_ids.set(ids)


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = {
            **_context_ids.get(),
            **{name: value for name, value in vars(record).items() if name not in _STANDARD},
        }
        trace = {"exception": self.formatException(record.exc_info)} if record.exc_info else {}
        if self._as_json:
            line = {"time": time, "level": record.levelname.lower(), "logger": record.name}
            return json.dumps(line | {"message": record.getMessage()} | fields | trace, default=str)
        pairs = (f"{name}={json.dumps(value, default=str)}" for name, value in fields.items())
        head = " ".join([time[11:19], record.levelname, ascii(record.getMessage())[1:-1], *pairs])
        return "\n".join([head, *trace.values()])


def configure(log_format: str | None) -> None:
    """Send logs to stderr as "json" or "text". By default, a terminal gets text and anything else JSON."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(log_format == "json" if log_format else not sys.stderr.isatty()))
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("epcache").setLevel(logging.INFO)
    # DBOS adds a handler of its own to a logger that has none.
    logging.getLogger("dbos").handlers = [handler]
    logging.getLogger("dbos").propagate = False
