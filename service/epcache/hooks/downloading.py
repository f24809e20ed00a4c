"""Download the files of a version that its model needs, and no others."""

import json
import os
import posixpath
import subprocess
import sys
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path

from ep_context.paths import relative_path
from epcache.config.hooks import Rule
from epcache.config.settings import Settings
from epcache.domain.errors import Problem
from epcache.hooks.registry import RemoteFile
from epcache.uploads.archives import unpack
from epcache.uploads.bodies import Part
from epcache.uploads.selection import (
    ReceivedSource,
    choose_model,
    find_models,
    is_sample,
    require_samples,
    select_source,
)
from epcache.uploads.spool import SpooledFile, Spools, UploadLimits

_ARCHIVES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".zip")


def download_source(files: Mapping[str, RemoteFile], rule: Rule, spools: Spools, settings: Settings) -> ReceivedSource:
    """Download the rule's model and samples from among `files`, with the weight files that the model names."""
    limits, unpacking = UploadLimits(settings, "The version"), UploadLimits(settings, "Unpacked, the version")

    def fetch(path: str, file: RemoteFile | SpooledFile) -> SpooledFile:
        if isinstance(file, SpooledFile):  # it came in an archive
            return file
        limits.charge(files=1)
        received = spools.copy(_charged(file.chunks(), limits))
        if file.sha256 not in (None, received.digest):
            raise Problem("digest_mismatch", f"{path!r} has the SHA-256 {received.digest}, not {file.sha256}.")
        return received

    available: dict[str, RemoteFile | SpooledFile] = {}
    has_model = bool(find_models(files))
    for path, file in files.items():
        if file.is_packed or (not has_model and path.lower().endswith(_ARCHIVES)):
            available.update(unpack(fetch(path, file), spools, unpacking))
        else:
            available[relative_path(path)] = file

    model = choose_model(available, rule.model, "The version")
    parts = [Part("model", model, fetch(model, available[model]))]
    folder = model.removesuffix(posixpath.basename(model))
    beside = [path for path in available if path.startswith(folder) and path != model]
    named = set(map(_file_name, _weight_locations(parts[0].file.path, settings))) if beside else set()
    parts += [Part("files", path, fetch(path, available[path])) for path in beside if _file_name(path) in named]
    if rule.samples:
        at = relative_path(rule.samples)
        within = [path for path in available if path == at or path.startswith(f"{at}/")]
        samples = {path: available[path] for path in within if is_sample(path)}
        parts += [Part("samples", path, fetch(path, file)) for path, file in require_samples(samples, at).items()]
    return select_source(parts, spools, settings, model, None)


def _charged(chunks: Iterator[bytes], limits: UploadLimits) -> Iterator[bytes]:
    for chunk in chunks:
        limits.charge(len(chunk))
        yield chunk


def _file_name(path: str) -> str:
    """Return the last part of a path, the same whatever its case, slashes or Unicode form."""
    return posixpath.basename(unicodedata.normalize("NFC", path).replace("\\", "/")).lower()


def _weight_locations(model: Path, settings: Settings) -> list[str]:
    """Return the weight files that `model` names. A child process parses it, with none of the server's secrets."""
    command = [sys.executable, "-P", "-m", "epcache.uploads.weights", str(model), str(int(settings.max_graph_size))]
    environment = {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),
        "OPENBLAS_NUM_THREADS": "1",
    }
    try:
        child = subprocess.run(command, env=environment, capture_output=True, timeout=settings.compile_timeout)
    except subprocess.TimeoutExpired:
        raise Problem("timeout", "Reading the model took longer than compile_timeout. Raise that limit.") from None
    if child.returncode:
        raise RuntimeError(f"Reading the model ended with status {child.returncode}: {child.stderr[-2000:]!r}")
    result = json.loads(child.stdout)
    # The compile says what is wrong with an invalid model. After any other error, a retry must find the weights.
    if result.get("code") not in (None, "invalid_model"):
        raise Problem(result["code"], result["detail"])
    return list(result.get("locations", []))
