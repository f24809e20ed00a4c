"""The `.bin` file in which OpenVINO's plugin keeps one blob for each partition."""

import os
import struct
from collections.abc import Mapping
from pathlib import Path

import bson
from bson.int64 import Int64

from ep_context.files import start_writeback
from ep_context.payload import Payload

_HEADER = struct.Struct("<8s4Q")  # magic, version, header size, table offset, table size
_MAGIC = b"OVEP_BIN"
_ALIGNMENT = 64 * 1024
_STRIDE = 32 << 20


def write_container(path: Path, blobs: Mapping[str, Payload], version: str) -> None:
    """Move `blobs`, by partition name, into a new container. Each one's file is deleted once it is in."""
    offsets = dict.fromkeys(blobs, 0)
    position = _HEADER.size + len(_table(blobs, offsets, version))
    for name, blob in blobs.items():
        offsets[name] = position + -position % _ALIGNMENT
        position = offsets[name] + blob.size
    table = _table(blobs, offsets, version)
    with path.open("wb", buffering=0) as file:
        file.write(_HEADER.pack(_MAGIC, 1, _HEADER.size, _HEADER.size, len(table)) + table)
        for name, blob in blobs.items():
            owned = blob.move()
            _copy(owned, file.fileno(), offsets[name])
            owned.path.unlink()


def read_container(path: Path) -> dict[str, Payload]:
    with path.open("rb") as file:
        magic, _, _, offset, size = _HEADER.unpack(file.read(_HEADER.size))
    if magic != _MAGIC:
        raise ValueError(f"{path.name} is not an OpenVINO container")
    table = bson.decode(Payload(path, offset, size).read())["blob_metadata_map"]
    return {name: Payload(path, entry["data_offset"], entry["size"]) for name, entry in table.items()}


def _copy(blob: Payload, container: int, offset: int) -> None:
    with blob.path.open("rb") as source:
        os.lseek(container, offset, os.SEEK_SET)
        done = 0
        while done < blob.size:
            # Within the kernel, and unlike copy_file_range, on every file system.
            if not (
                sent := os.sendfile(container, source.fileno(), blob.offset + done, min(blob.size - done, _STRIDE))
            ):
                raise EOFError(f"{blob.path.name} is cut short")
            done += sent
            start_writeback(container)


def _table(blobs: Mapping[str, Payload], offsets: Mapping[str, int], version: str) -> bytes:
    # Always 64-bit, so that the table's size does not depend on the offsets in it.
    entries = {name: {"data_offset": Int64(offsets[name]), "size": Int64(blob.size)} for name, blob in blobs.items()}
    return bson.encode({"blob_metadata_map": entries, "producer": "epcache", "version": f"{version}.0"})
