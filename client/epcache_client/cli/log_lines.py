"""Log one line for each record, as text or as JSON."""

import json
import logging
import sys
from collections.abc import Callable, Mapping
from datetime import UTC, datetime

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}
_Context = Callable[[], Mapping[str, str]]


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool, context: _Context) -> None:
        super().__init__()
        self._as_json = as_json
        self._context = context

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = {
            **self._context(),
            **{name: value for name, value in vars(record).items() if name not in _STANDARD},
        }
        trace = {"exception": self.formatException(record.exc_info)} if record.exc_info else {}
        if self._as_json:
            line = {"time": time, "level": record.levelname.lower(), "logger": record.name}
            return json.dumps(line | {"message": record.getMessage()} | fields | trace, default=str)
        pairs = (f"{name}={json.dumps(value, default=str)}" for name, value in fields.items())
        head = " ".join([time[11:19], record.levelname, ascii(record.getMessage())[1:-1], *pairs])
        return "\n".join([head, *trace.values()])


def log_to_stderr(log_format: str | None, context: _Context = dict) -> logging.Handler:
    """Send logs to stderr as "json" or "text", each with the fields of `context`, and return the handler.

    By default, a terminal gets text and anything else JSON.
    """
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(log_format == "json" if log_format else not sys.stderr.isatty(), context))
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("epcache").setLevel(logging.INFO)
    return handler
