"""A front for a server, with a certificate of its own."""

import contextlib
import socket
import socketserver
import ssl
import subprocess
import threading

import httpx


@contextlib.contextmanager
def relaying(url, accept):
    """Yields the port of a server that passes on to `url` whatever socket `accept` makes of a connection."""

    class Forward(socketserver.BaseRequestHandler):
        def handle(self):
            with contextlib.suppress(OSError), accept(self.request) as near:
                near.settimeout(0.02)
                with socket.create_connection(("127.0.0.1", httpx.URL(url).port), 0.02) as far:
                    while relay(near, far) and relay(far, near):
                        pass

    def relay(source, sink):
        with contextlib.suppress(TimeoutError):
            sink.sendall(data := source.recv(1 << 20))
            return bool(data)
        return True

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Forward) as front:
        threading.Thread(target=front.serve_forever).start()
        try:
            yield front.server_address[1]
        finally:
            front.shutdown()


def with_tls(folder):
    subject = ["-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1,DNS:localhost"]
    subject += ["-newkey", "rsa:2048", "-nodes"]
    command = ["openssl", "req", "-x509", *subject, "-keyout", folder / "key.pem", "-out", folder / "ca.pem"]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "ca.pem", folder / "key.pem")
    return lambda connection: context.wrap_socket(connection, server_side=True)
