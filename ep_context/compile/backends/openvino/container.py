"""The `.bin` file in which OpenVINO's plugin keeps one blob for each partition."""

import contextlib
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path

import bson
from bson.int64 import Int64

from ep_context.fast_files import HashingWriter, discard_start
from ep_context.payload import Payload

_HEADER = struct.Struct("<8s4Q")  # magic, version, header size, table offset, table size
_MAGIC = b"OVEP_BIN"
_ALIGNMENT = 64 * 1024
_CHUNKS_BETWEEN_HOLES = 16


def container_format(plugin: str) -> str:
    """Return the version of the container that a version of the plugin reads."""
    return "1.1" if tuple(map(int, plugin.split(".")[:2])) >= (1, 8) else "1.0"


def write_container(path: Path, blobs: Mapping[str, Payload], version: str, *, drain: bool) -> str:
    """Move `blobs`, by partition name, into a new container, and return its SHA-256.

    With `drain`, each blob has a file of its own, which is used up.
    """
    path.unlink(missing_ok=True)  # of an earlier attempt
    offsets = dict.fromkeys(blobs, 0)
    position = _HEADER.size + len(_table(blobs, offsets, version))
    for name, blob in blobs.items():
        offsets[name] = position + -position % _ALIGNMENT
        position = offsets[name] + blob.size
    table = _table(blobs, offsets, version)
    with contextlib.closing(HashingWriter(path)) as file:
        file.write(_HEADER.pack(_MAGIC, 1, _HEADER.size, _HEADER.size, len(table)) + table)
        for name, blob in blobs.items():
            file.write(bytes(offsets[name] - file.size))
            for chunk in _drain(blob.move()) if drain else blob.move().chunks():
                file.write(chunk)
        return file.digest()


def read_container(path: Path) -> dict[str, Payload]:
    """Return a container's blobs by partition name. Raises ValueError if the file is not one."""
    with path.open("rb") as file:
        magic, _, _, offset, size = _HEADER.unpack(file.read(_HEADER.size))
    if magic != _MAGIC:
        raise ValueError(f"{path.name} is not an OpenVINO container")
    table = bson.decode(Payload(path, offset, size).read())["blob_metadata_map"]
    return {name: Payload(path, entry["data_offset"], entry["size"]) for name, entry in table.items()}


def _drain(blob: Payload) -> Iterator[bytes]:
    """Yield a blob's bytes and empty its file meanwhile, so that the kernel reuses its pages and never writes them."""
    position = blob.offset
    with blob.path.open("r+b") as file:
        for count, chunk in enumerate(blob.chunks(), 1):
            yield chunk
            position += len(chunk)
            if count % _CHUNKS_BETWEEN_HOLES == 0:
                discard_start(file.fileno(), position)
    blob.path.unlink()


def _table(blobs: Mapping[str, Payload], offsets: Mapping[str, int], version: str) -> bytes:
    # Always 64-bit, so that the table's size does not depend on the offsets in it.
    entries = {name: {"data_offset": Int64(offsets[name]), "size": Int64(blob.size)} for name, blob in blobs.items()}
    return bson.encode({"blob_metadata_map": entries, "producer": "epcache", "version": f"{version}.0"})
