"""Each download is a list of spans of stored blobs, so every form has a size and ranges and is never built."""

import tarfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from epcache.answers import embedded_form, files_of
from epcache.keys import digest_of
from epcache.manifest import Manifest
from epcache.problems import Problem, listing
from epcache.store.blobs import BlobReader

Span = tuple[str | bytes, int, int]
"""A blob's digest or literal bytes, an offset into it, and a size."""


@dataclass(frozen=True)
class Download:
    spans: list[Span]
    etag: str
    """For a single file, its SHA-256."""

    @property
    def size(self) -> int:
        return sum(size for _, _, size in self.spans)

    def digests(self) -> set[str]:
        return {source for source, _, _ in self.spans if isinstance(source, str)}

    def chunks(self, readers: Mapping[str, BlobReader], start: int, end: int) -> Iterator[bytes]:
        position = 0
        for source, offset, size in self.spans:
            first, last = max(start - position, 0), min(end - position, size)
            if first < last and isinstance(source, bytes):
                yield source[offset + first : offset + last]
            elif first < last and isinstance(source, str):
                yield from readers[source].chunks(offset + first, last - first)
            position += size


def file_download(manifest: Manifest, name: str, embed: bool) -> Download:
    """The model answers to any name that ends in `.onnx`."""
    if name.lower().endswith(".onnx"):
        if embed:
            form = embedded_form(manifest)
            return Download(list(form.spans), form.sha256)
        name = manifest.files[0].name
    files = {} if embed else {file.name: file for file in manifest.files}
    if name not in files:
        raise Problem("not_found", f"This form has no file {name!r}, only {listing(files or ['model.onnx'])}.")
    return Download([(files[name].sha256, 0, files[name].size)], files[name].sha256)


def tar_download(manifest: Manifest, name: str, embed: bool) -> Download:
    files = files_of(manifest, name, embed)
    modified = int(manifest.created_at.timestamp())
    spans: list[Span] = []
    for file in files:
        entry = tarfile.TarInfo(file.name)
        entry.size, entry.mtime = file.size, modified
        spans += [_literal(entry.tobuf(tarfile.PAX_FORMAT, "utf-8")), *file_download(manifest, file.name, embed).spans]
        spans.append(_literal(bytes(-file.size % tarfile.BLOCKSIZE)))
    spans.append(_literal(bytes(2 * tarfile.BLOCKSIZE)))
    return Download(spans, digest_of([modified, *((file.name, file.sha256) for file in files)]))


def _literal(data: bytes) -> Span:
    return data, 0, len(data)
