"""Download the files of a version that its model needs, and no others."""

import functools
import posixpath
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

from ep_context.paths import relative_path
from ep_context.payload import CHUNK_BYTES
from epcache.config.hooks import Rule
from epcache.config.settings import Settings
from epcache.domain.errors import Problem, listing
from epcache.hooks.registry import RemoteFile
from epcache.uploads.archives import unpack
from epcache.uploads.bodies import Part
from epcache.uploads.selection import ReceivedSource, find_models, is_sample, require_samples, select_source
from epcache.uploads.spool import Received, Spools, UploadLimits

_ARCHIVES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".zip")
# How ONNX spells the entry that names a weight file, up to the name's length.
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x00-\x7f]|[\x80-\xff][\x00-\x1f])")
_OVERLAP_BYTES = 4200


def gather(files: Mapping[str, RemoteFile], rule: Rule, spools: Spools, settings: Settings) -> ReceivedSource:
    limits, unpacking = UploadLimits(settings, "The version"), UploadLimits(settings, "Unpacked, the version")

    def download(path: str, file: RemoteFile) -> Received:
        limits.charge(files=1)
        received = spools.copy(_charged(file.chunks(), limits))
        if file.sha256 not in (None, received.digest):
            raise Problem("digest_mismatch", f"{path!r} has the SHA-256 {received.digest}, not {file.sha256}.")
        return received

    offered: dict[str, Callable[[], Received]] = {}
    has_model = bool(find_models(files))
    for path, file in files.items():
        if file.is_packed or (not has_model and path.lower().endswith(_ARCHIVES)):
            archive = download(path, file)
            for name, inside in unpack(archive.path, archive.head, spools, unpacking).items():
                offered[name] = functools.partial(_itself, inside)
        else:
            offered[relative_path(path)] = functools.partial(download, path, file)

    model = _choose(offered, rule.model)
    parts = [Part("model", model, offered[model]())]
    beside = [path for path in offered if path.startswith(model.rpartition("/")[0] + "/" * ("/" in model))]
    named = _named_in(parts[0].file.path, set(map(_file_name, beside)))
    parts += [Part("files", path, offered[path]()) for path in beside if path != model and _file_name(path) in named]
    if rule.samples:
        at = relative_path(rule.samples)
        samples = {path: get for path, get in offered.items() if f"{path}/".startswith(f"{at}/") and is_sample(path)}
        parts += [Part("samples", path, get()) for path, get in require_samples(samples, at).items()]
    return select_source(parts, spools, settings, model, None)


def _itself(file: Received) -> Received:
    return file


def _charged(chunks: Iterator[bytes], limits: UploadLimits) -> Iterator[bytes]:
    for chunk in chunks:
        limits.charge(len(chunk))
        yield chunk


def _choose(paths: Collection[str], choice: str | None) -> str:
    found = find_models(paths, choice)
    if len(found) > 1:
        raise Problem("ambiguous_model", f"The version has several models: {listing(found)}. Set the rule's `model`.")
    if not found:
        lacking = repr(choice) if choice else ".onnx file"
        held = find_models(paths) or sorted(paths)
        raise Problem("no_model", f"The version has no {lacking}. It holds: {listing(held)}.")
    return found[0]


def _file_name(path: str) -> str:
    return posixpath.basename(unicodedata.normalize("NFC", path).replace("\\", "/")).lower()


def _named_in(model: Path, candidates: set[str]) -> set[str]:
    """Those file names that the model may use for weights.

    This process parses no model, so it only searches the bytes. A false match costs one download.
    """
    named, tail = set(), b""
    with model.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            window = tail + chunk
            for found in _LOCATION.finditer(window):
                size = sum((byte & 0x7F) << 7 * position for position, byte in enumerate(found[1]))
                name = _file_name(window[found.end() : found.end() + size].decode(errors="replace"))
                named |= {name} & candidates
            tail = window[-_OVERLAP_BYTES:]
    return named
