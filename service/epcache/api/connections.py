"""Close the connections whose client has stalled, and refuse those for which there is no descriptor to spare.

uvicorn times only the silence after an answer, and a single byte stops that clock. Neither it nor h11 has a public way
to send from a file or to skip a copy, so both are bounded to one minor version, and `tests/domain/test_connections.py`
checks each thing that is assumed of them here.
"""

import asyncio
import fcntl
import logging
import os
import resource
import socket
import struct
import termios
from typing import Any

import h11
from h11._readers import ContentLengthReader
from typing_extensions import override
from uvicorn.protocols.http.h11_impl import H11Protocol

from epcache.api.errors import out_of_descriptors, respond
from epcache.store.blobs.blob_store import FileSpan

_CHECKS_PER_TIMEOUT = 4
_UNSENT_BYTES = 256 << 10
"""What the kernel queues for a client beyond what is on its way. By default that is megabytes."""
_REFUSED_BODY_BYTES = 1 << 20
"""Many clients read an early refusal only once they have sent all. They may go on, at this much in each timeout."""
_LARGE_READ_BYTES = 16 << 10
_MAX_SPARE_DESCRIPTORS = 1024
_REFUSAL_SECONDS = 1
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)

logger = logging.getLogger("epcache")


class Connection(H11Protocol):
    """Ends once its client has kept it waiting for `timeout`. The time that the server takes never counts.

    It builds on h11, since httptools has no limit on a request's head, and drops the body of one that offers HTTP/2.
    """

    def __init__(self, timeout: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.app_state = {**self.app_state, "connection": self}  # uvicorn hands this to each request
        self._check_seconds = timeout / _CHECKS_PER_TIMEOUT
        self._answers = 0
        self._drains = 0
        self._received_since_answer = 0

    def is_open(self) -> bool:
        """Return whether the answer can go on. If not, uvicorn drops the rest of it."""
        self.cycle.disconnected |= self.transport.is_closing()  # uvicorn itself would learn that only later
        return not self.cycle.disconnected

    async def send_file(self, span: FileSpan) -> int:
        """Send part of a body straight from a file, for which neither ASGI nor uvloop has a call.

        Returns how many bytes went. If that is less than all, the connection has ended.
        """
        self.conn.send_with_data_passthrough(h11.Data(range(span.size)))  # type: ignore[arg-type] # only counted
        self.transport.set_write_buffer_limits(0)  # so that a drain waits for the last byte
        sent = 0
        try:
            while sent < span.size:
                while self.flow.write_paused:
                    await self.flow.drain()
                if not self.is_open():
                    break
                sent += self._send_some(span.descriptor, span.offset + sent, span.size - sent)
        except (OSError, EOFError):  # the client has gone, or the file was cut short just now
            self.transport.abort()
        return sent

    def _send_some(self, descriptor: int, offset: int, size: int) -> int:
        try:
            sent = os.sendfile(self._socket.fileno(), descriptor, offset, size)
        except BlockingIOError:
            # The transport waits for room on behalf of this one byte, and notices a client that stalls or goes.
            self.transport.write(byte := os.pread(descriptor, 1, offset))
            sent = len(byte)
        if not sent:
            raise EOFError
        return sent

    @override
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._socket = transport.get_extra_info("socket")
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        spare = min(limit // 4, _MAX_SPARE_DESCRIPTORS)
        # The kernel hands out the lowest free number, so every descriptor below this one is in use.
        if (free := limit - self._socket.fileno()) <= spare:
            _refuse(transport, _REFUSAL_SECONDS if free > spare // 2 else 0)
            return
        super().connection_made(transport)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        self._timer = self.loop.call_later(self._check_seconds, self._check, self._progress(), 1)

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    @override
    def data_received(self, data: bytes) -> None:
        self._received_since_answer += len(data)
        if not self._pass_on_uncopied(data):
            super().data_received(data)

    def _pass_on_uncopied(self, data: bytes) -> bool:
        """Hand bytes from the middle of a large body to the request, and return whether they were such.

        h11 and uvicorn would copy them four times, which takes as long as hashing them.
        """
        reader = self.conn._reader  # h11 has no public way to skip bytes
        if not (isinstance(reader, ContentLengthReader) and _LARGE_READ_BYTES <= len(data) < reader._remaining):
            return False
        if self.cycle.body or self.cycle.response_complete or self.conn.trailing_data[0]:
            return False
        reader._remaining -= len(data)
        self.cycle.body = data  # type: ignore[assignment]
        self.flow.pause_reading()
        self.cycle.message_event.set()
        return True

    @override
    def resume_writing(self) -> None:
        self._drains += 1
        super().resume_writing()

    @override
    def on_response_complete(self) -> None:
        self._answers += 1
        self._received_since_answer = 0
        super().on_response_complete()

    def _progress(self) -> tuple[int, ...] | None:
        """Return a value that changes as the client does its part; None while it is the server's turn."""
        if buffered := self.transport.get_write_buffer_size():
            # A slow reader shortens the kernel's queue long before the kernel takes more from the buffer.
            (queued,) = struct.unpack("i", fcntl.ioctl(self._socket.fileno(), termios.TIOCOUTQ, bytes(4)))
            return self._drains, buffered, queued
        if self.cycle is None or self.cycle.response_complete:
            return self._answers, self._received_since_answer // _REFUSED_BODY_BYTES
        return None

    def _check(self, before: tuple[int, ...] | None, checks: int) -> None:
        progress = self._progress()
        stalled_checks = checks if progress and progress == before else 0
        if stalled_checks < _CHECKS_PER_TIMEOUT:
            self._timer = self.loop.call_later(self._check_seconds, self._check, progress, stalled_checks + 1)
        elif self.transport.get_write_buffer_size():
            logger.warning("An answer went unread for connection_timeout, and was cut off")
            # A close would wait for the client to read the rest, first here and then in the kernel.
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            self.transport.abort()
        else:
            self.transport.close()


def _refuse(transport: asyncio.Transport, seconds: float) -> None:
    """Answer 503, and discard the request for `seconds`, since a close before it is read resets the connection."""
    response = respond(out_of_descriptors(), {"Connection": "close"})
    head = [b"HTTP/1.1 503 Service Unavailable", *map(b": ".join, response.raw_headers)]
    transport.set_protocol(asyncio.Protocol())
    transport.write(b"\r\n".join([*head, b"", response.body]))
    transport.write_eof()
    asyncio.get_running_loop().call_later(seconds, transport.close)
