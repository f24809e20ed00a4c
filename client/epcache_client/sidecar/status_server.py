"""Tell a probe over HTTP whether every model is in place."""

import contextlib
import json
import socket
import sys
import time
from collections.abc import Callable, Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from epcache_base.problems import Problem

_CONNECTION_SECONDS = 10
_MAX_CONNECTIONS = 32


class _BoundedServer(ThreadingHTTPServer):
    """Ends a connection that is too old, and the oldest when there are too many, so that a probe always gets in."""

    allow_reuse_address = sys.platform != "win32"  # there it would take a port that is in use
    request_queue_size = 128

    def __init__(self, host: str, port: int, handler: type[BaseHTTPRequestHandler]) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._deadlines: dict[socket.socket, float] = {}
        super().__init__((host, port), handler)

    def get_request(self) -> tuple[socket.socket, Any]:
        connection, address = super().get_request()
        self._deadlines[connection] = time.monotonic() + _CONNECTION_SECONDS
        return connection, address

    def service_actions(self) -> None:
        # A socket's own timeout is for each read, so a head that trickles would never meet it.
        for connection, deadline in list(self._deadlines.items()):
            if connection.fileno() < 0:
                del self._deadlines[connection]
            elif time.monotonic() > deadline:
                self._end(connection)
        if len(self._deadlines) > _MAX_CONNECTIONS:
            self._end(next(iter(self._deadlines)))

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exc_info()[1], ConnectionError):
            super().handle_error(request, client_address)

    def _end(self, connection: socket.socket) -> None:
        del self._deadlines[connection]
        with contextlib.suppress(OSError):  # its thread has just closed it
            connection.shutdown(socket.SHUT_RDWR)


def status_server(read_status: Callable[[], Mapping[str, Any]], host: str, port: int) -> ThreadingHTTPServer:
    """Return a bound server for /healthz and /readyz. Raises `invalid_settings` if it cannot listen."""

    class Handler(BaseHTTPRequestHandler):
        timeout = _CONNECTION_SECONDS

        def do_GET(self) -> None:
            status = read_status()
            code = {"/healthz": 200, "/readyz": 200 if status["ready"] else 503}.get(self.path, 404)
            self.send_response(code)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            models = {
                name: {"ready": each["ready"], "problem": each["problem"] and each["problem"]["code"]}
                for name, each in status["models"].items()
            }
            self.wfile.write(json.dumps({"ready": status["ready"], "models": models}).encode() + b"\n")

        def log_message(self, *_: object) -> None:
            pass

    try:
        return _BoundedServer(host, port, Handler)
    except OSError as error:
        raise Problem("invalid_settings", f"Cannot listen on {host} port {port}: {error.strerror}.") from None
