"""Request bodies, fed chunk by chunk: a bare file, or multipart form data."""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from ep_context.formats import HEAD_BYTES, other_format
from epcache.uploads.archives import is_archive
from epcache.uploads.spool import Spool, SpooledFile, Spools, UploadLimits
from epcache_base.problems import Problem


class Part(NamedTuple):
    field: str
    filename: str
    file: SpooledFile


class Body(Protocol):
    def feed(self, data: bytes) -> None:
        """Take the next chunk. Raises `too_large`, or another problem as soon as the body is known to be wrong."""

    def finish(self) -> tuple[list[Part], str]:
        """Return the files, and the SHA-256 of the body as it was sent."""


class BareBody:
    def __init__(self, spools: Spools, limits: UploadLimits, *, expect_model: bool) -> None:
        self._spool = spools.new()
        self._limits = limits
        self._must_check_format = expect_model

    def feed(self, data: bytes) -> None:
        """Write the next chunk. A file that should be a model is refused as soon as its head shows that it is not."""
        self._limits.charge(len(data))
        self._spool.write(data)
        if self._must_check_format and len(self._spool.head) == HEAD_BYTES:
            self._must_check_format = False
            refuse_other_format(self._spool.head)

    def finish(self) -> tuple[list[Part], str]:
        """Return the body as one nameless part, and its SHA-256."""
        file = self._spool.finish()
        return [Part("", "", file)], file.digest


class MultipartBody:
    """Streams each part to its own file. Starlette's form parser would spool them all a second time."""

    def __init__(self, spools: Spools, limits: UploadLimits, boundary: bytes, *, hashed: bool) -> None:
        self._spools = spools
        self._limits = limits
        self._digest = hashlib.sha256() if hashed else None
        self._parts: list[Part] = []
        self._header, self._value, self._disposition = bytearray(), bytearray(), b""
        self._open: tuple[str, str, Spool] | None = None
        self._ended = False
        with _parsing():
            self._parser = MultipartParser(
                boundary,
                {
                    "on_header_field": lambda data, start, end: self._header.extend(data[start:end]),
                    "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
                    "on_header_end": self._end_header,
                    "on_headers_finished": self._begin_part,
                    "on_part_data": self._write,
                    "on_part_end": self._end_part,
                    "on_end": self._end,
                },
            )

    def feed(self, data: bytes) -> None:
        """Parse the next chunk. Raises `invalid_request` if it is not valid form data."""
        self._limits.charge(len(data))
        if self._digest:
            self._digest.update(data)
        with _parsing():
            self._parser.write(data)

    def finish(self) -> tuple[list[Part], str]:
        """Return the parts, and the body's SHA-256 if it was `hashed`. Raises `incomplete_upload`."""
        if not self._ended:
            raise Problem("incomplete_upload", "The multipart body ends before its last boundary. Send it again.")
        return self._parts, self._digest.hexdigest() if self._digest else ""

    def _end_header(self) -> None:
        if self._header.lower() == b"content-disposition":
            self._disposition = bytes(self._value)
        self._header.clear()
        self._value.clear()

    def _begin_part(self) -> None:
        self._limits.charge(files=1)
        parameters = parse_options_header(self._disposition)[1]
        self._disposition = b""
        field = parameters.get(b"name", b"").decode(errors="replace")
        if b"filename" not in parameters:
            detail = f"The form field {field!r} is not a file. Send files as -F NAME=@PATH, and options in the query."
            raise Problem("invalid_request", detail)
        self._open = (field, parameters[b"filename"].decode(errors="replace"), self._spools.new())

    def _write(self, data: bytes, start: int, end: int) -> None:
        if self._open:
            self._open[2].write(memoryview(data)[start:end])

    def _end_part(self) -> None:
        if self._open:
            field, filename, spool = self._open
            file = spool.finish()
            # A browser sends an empty, nameless part for a file input that was left blank.
            if filename or file.size:
                self._parts.append(Part(field, filename, file))
            self._open = None

    def _end(self) -> None:
        self._ended = True


def refuse_other_format(head: bytes) -> None:
    """Raise `invalid_model` if a file starts like a known format that is neither ONNX nor an archive."""
    description = other_format(head)
    if description and not is_archive(head):
        raise Problem("invalid_model", f"The file is not an ONNX model: it is {description}.")


@contextlib.contextmanager
def _parsing() -> Iterator[None]:
    try:
        yield
    except FormParserError as error:
        raise Problem("invalid_request", f"The body is not valid multipart form data: {error}.") from None
