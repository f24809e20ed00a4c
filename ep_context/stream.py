"""The streaming writer: a serialised model whose payloads are spliced in from disk."""

import bisect
import itertools
import os
import re
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path

from ep_context.payload import CHUNK_BYTES, MovedError, Payload, TypedPayload
from epcache_base import protobuf
from epcache_base.files import temporary_name, write_chunks
from epcache_base.problems import ModelError

MAX_MODEL_BYTES = 2**31 - 1
"""The largest message that protobuf parses, and so the largest `.onnx` file."""

# Random for each process, so that no model's own bytes can pass for a placeholder.
_PLACEHOLDER_PREFIX = f"<payload {secrets.token_hex(16)} ".encode()
_PLACEHOLDER = re.compile(_PLACEHOLDER_PREFIX + rb"\d+>")
_serial_numbers = itertools.count()

Part = bytes | Payload


def new_placeholder() -> bytes:
    """Return bytes to stand for a payload, which no other payload in this process has."""
    return b"%b%d>" % (_PLACEHOLDER_PREFIX, next(_serial_numbers))


def is_placeholder(value: bytes) -> bool:
    """Return whether a field's value stands for a payload."""
    return _PLACEHOLDER.fullmatch(value) is not None


def size_of(part: Part) -> int:
    """Return a part's length in bytes."""
    return len(part) if isinstance(part, bytes) else part.size


def chunks_of(part: Part) -> Iterator[bytes]:
    """Yield a part's bytes, at most 1 MiB at a time."""
    if isinstance(part, Payload):
        return part.chunks()
    return (part[start : start + CHUNK_BYTES] for start in range(0, len(part), CHUNK_BYTES))


class ModelStream:
    """The bytes of one `.onnx` file, produced on demand. `ContextGraph.into_stream` makes one.

    Iterate over it for chunks of at most 1 MiB, as often as you like.
    """

    def __init__(self, parts: list[Part]) -> None:
        self._parts = [part if isinstance(part, bytes) else part.move() for part in parts]

    @property
    def size(self) -> int:
        """The length in bytes, known before any payload is read."""
        return sum(map(size_of, self._parts))

    def __iter__(self) -> Iterator[bytes]:
        for part in self._parts:
            yield from chunks_of(part)

    def write_to(self, path: str | os.PathLike[str]) -> str:
        """Write the model to `path` and return its SHA-256.

        The file is replaced in one step, so a failure leaves it as it was, and it may be the very
        file that the payloads point into. In that case, any later use of the stream raises `ModelError`.
        """
        with temporary_name(Path(path).parent) as partial:
            digest = write_chunks(partial, self)
            partial.replace(path)
        return digest

    def into_parts(self) -> list[Part]:
        """Give up the pieces, small bytes and payloads in order, to a caller that splices them itself."""
        return [part if isinstance(part, bytes) else part.move() for part in self._parts]


def splice(serialised: bytes, payloads: Mapping[bytes, Payload]) -> list[Part]:
    """Replace each placeholder in a serialised message by its payload, and correct the lengths around it."""
    found = list(_PLACEHOLDER.finditer(serialised))
    if len({match[0] for match in found}) < len(found):
        raise MovedError("a placeholder was copied, but its payload can have only one owner")
    if any(match[0] not in payloads for match in found):
        raise MovedError("the graph still names a payload that was moved out of it")
    parts = _splice(serialised, 0, len(serialised), [match.start() for match in found], payloads)
    size = sum(map(size_of, parts))
    if size > MAX_MODEL_BYTES:
        raise ModelError(
            "too_large",
            f"As one file the model would take {size:,} bytes, and protobuf allows {MAX_MODEL_BYTES:,}. "
            "Use the separate form (do not embed), which keeps the blob beside the .onnx and has no limit.",
        )
    return parts


def _splice(data: bytes, start: int, end: int, marks: list[int], payloads: Mapping[bytes, Payload]) -> list[Part]:
    parts: list[Part] = []
    copied = start
    for record in protobuf.records(data, start, end):
        index = bisect.bisect_left(marks, record.start)
        if index == len(marks):
            break
        if marks[index] >= record.end:
            continue
        parts.append(data[copied : record.start])
        copied = record.end
        if marks[index] > record.body:
            inner = _splice(data, record.body, record.end, marks, payloads)
        else:
            inner = [payloads[data[record.body : record.end]]]
        if not isinstance(inner[0], TypedPayload):
            parts.append(protobuf.length_prefix(record.number, sum(map(size_of, inner))))
        parts += inner
    parts.append(data[copied:end])
    return parts
