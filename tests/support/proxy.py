"""A TCP proxy on loopback that can fail as networks do."""

import contextlib
import socket
import threading

import httpx


class Proxy:
    def __init__(self, url):
        self._port = httpx.URL(url).port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.passed = {"up": 0, "down": 0}
        self.faults = {}
        """By direction, after how many bytes in all to do what, once: "cut", "flip" a byte, "stall" for good, or
        "hold" that connection until `release`."""
        self.holding, self._released = threading.Event(), threading.Event()
        self.stalled = threading.Event()
        self._down = False
        self._sockets = []
        threading.Thread(target=self._accept, daemon=True).start()

    @contextlib.contextmanager
    def outage(self):
        self._down = True
        _cut(*self._sockets)
        yield
        self._down = False

    def release(self):
        self._released.set()

    def close(self):
        self.release()
        _cut(self._listener, *self._sockets)
        for each in (self._listener, *self._sockets):
            each.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                if self._down:
                    near.close()
                    continue
                far = socket.create_connection(("127.0.0.1", self._port))
                self._sockets += [near, far]
                for ends in ((near, far, "up"), (far, near, "down")):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, direction):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self.passed[direction] += len(data)
                after, fault = self.faults.get(direction, (0, None))
                if fault and self.passed[direction] > after and self.faults.pop(direction, None):
                    if fault == "cut":
                        break
                    if fault == "stall":
                        self.stalled.set()
                    if fault == "hold":
                        self.holding.set()
                        self._released.wait()
                    else:
                        data = data[:-1] + bytes([data[-1] ^ 1])
                if not self.stalled.is_set():
                    sink.sendall(data)
        _cut(source, sink)
        source.close()  # with unread data, which resets the connection


def _cut(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
