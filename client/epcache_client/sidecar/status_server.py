"""Tell a probe over HTTP whether every model is in place."""

import json
import socket
import sys
from collections.abc import Callable, Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from epcache_client.problems import Problem


def status_server(read_status: Callable[[], Mapping[str, Any]], host: str, port: int) -> ThreadingHTTPServer:
    """Return a bound server for /healthz and /readyz. Raises `invalid_settings` if it cannot listen."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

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

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        allow_reuse_address = sys.platform != "win32"  # there it would take a port that is in use

    try:
        return Server((host, port), Handler)
    except OSError as error:
        raise Problem("invalid_settings", f"Cannot listen on {host} port {port}: {error.strerror}.") from None
