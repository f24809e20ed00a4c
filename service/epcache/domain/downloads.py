"""Each download is a list of spans of stored blobs, so every form has a size and ranges and is never built."""

import hashlib
import tarfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from epcache.domain.results import embedded_form, files_of
from epcache_base.digests import digest_of
from epcache_base.problems import Problem, listing
from epcache_client.protocol.builds import StoredFile
from epcache_client.protocol.manifest import Manifest

Form = Literal["separate", "embedded", "quantised"]
"""The part of a file's address that follows its artifact's key."""


@dataclass(frozen=True)
class StoredPiece:
    """One file."""

    spans: list[tuple[str, int, int]]
    """A blob's digest, an offset into it, and a size."""
    sha256: str

    def __len__(self) -> int:
        return sum(size for _, _, size in self.spans)

    def digests(self) -> list[str]:
        """Return the blobs that the file is made of."""
        return sorted({digest for digest, _, _ in self.spans})

    def spans_of(self, part: range) -> Iterator[tuple[str, int, int]]:
        """Yield the spans that make up a range of the file."""
        position = 0
        for digest, offset, size in self.spans:
            start, end = max(part.start - position, 0), min(part.stop - position, size)
            if start < end:
                yield digest, offset + start, end - start
            position += size


@dataclass(frozen=True)
class Download:
    pieces: list[StoredPiece | bytes]
    etag: str
    """For a single file, its SHA-256."""

    @property
    def size(self) -> int:
        return sum(map(len, self.pieces))

    def digests(self) -> set[str]:
        """Return the blobs that the download is made of."""
        return {digest for piece in self.pieces if isinstance(piece, StoredPiece) for digest in piece.digests()}

    @property
    def is_one_blob(self) -> bool:
        return self.digests() == {self.etag}


def form_download(manifest: Manifest, form: str, name: str) -> Download:
    """Return the file that an address names by its `Form`. Raises `not_found`."""
    if form != "quantised":
        return file_download(manifest, name, form == "embedded")
    if not manifest.quantised:
        raise Problem("not_found", "epcache has not quantised this artifact's model. Build it with `quantize`.")
    files = {file.name: file for file in manifest.quantised}
    # The model names its weights' file, so only the model can have another name.
    if file := manifest.quantised[0] if name.lower().endswith(".onnx") else files.get(name):
        return blob_download(file)
    raise Problem("not_found", f"The quantised model has no file {name!r}, only {listing(files)}.")


def file_download(manifest: Manifest, name: str, embed: bool) -> Download:
    """Return one file of a form. The model answers to any name that ends in `.onnx`. Raises `not_found`."""
    if name.lower().endswith(".onnx"):
        if embed:
            form = embedded_form(manifest)
            return Download([StoredPiece(form.spans, form.sha256)], form.sha256)
        name = manifest.files[0].name
    if manifest.self_test and name == manifest.self_test.name:
        return blob_download(manifest.self_test)
    files = {} if embed else {file.name: file for file in manifest.files}
    if name not in files:
        raise Problem("not_found", f"This form has no file {name!r}, only {listing(files or ['model.onnx'])}.")
    return blob_download(files[name])


def blob_download(file: StoredFile) -> Download:
    """Return a file that is stored as it is."""
    return Download([StoredPiece([(file.sha256, 0, file.size)], file.sha256)], file.sha256)


def bytes_download(content: bytes) -> Download:
    """Return a small file that is made for each request."""
    return Download([content], hashlib.sha256(content).hexdigest())


def tar_download(manifest: Manifest, name: str, embed: bool) -> Download:
    """Return a tar of all files of a form, with the model under `name`."""
    files = {file.name: file_download(manifest, file.name, embed) for file in files_of(manifest, name, embed)}
    return tar_of(files, int(manifest.created_at.timestamp()))


def tar_of(files: Mapping[str, Download], modified: int) -> Download:
    """Return a tar of these files, by path."""
    pieces: list[StoredPiece | bytes] = []
    for path, file in files.items():
        entry = tarfile.TarInfo(path)
        entry.size, entry.mtime = file.size, modified
        pieces += [entry.tobuf(tarfile.PAX_FORMAT, "utf-8"), *file.pieces]
        pieces.append(bytes(-file.size % tarfile.BLOCKSIZE))
    pieces.append(bytes(2 * tarfile.BLOCKSIZE))
    return Download(pieces, digest_of([modified, *((path, file.etag) for path, file in files.items())]))
