"""Make the requests for what is on this machine: its models and folders, and the machine itself."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from epcache_base.files import sha256_of
from epcache_base.problems import Problem
from epcache_client.local.model import LocalModel, is_path, read_local, require_file
from epcache_client.protocol.builds import Build
from epcache_client.protocol.bundles import BundleRequest, folder_of_one
from epcache_client.protocol.layout import split_scope
from epcache_client.protocol.models import Machine, ResolveRequest
from epcache_client.protocol.names import is_digest, short_name
from epcache_client.protocol.request_paths import check_paths
from epcache_client.protocol.spec import DEFAULT_TOOLCHAIN, BundleOptions, MachineBundleOptions, default_name, validated
from epcache_client.vendors import ANY_CPU

Place = str | os.PathLike[str]

_PROBE_SECONDS = 300
# In ASCII, since a pipe on Windows has the system's code page.
_PROBE = """import os, epcache_client
print("\\n" + epcache_client.this_machine().model_dump_json(ensure_ascii=True), flush=True)
os._exit(0)
"""


def probe_machine() -> Machine:
    """Describe this machine, in a process of its own so that this one loads no vendor's library.

    Raises `target_unavailable` if ONNX Runtime cannot be used, and `unavailable` if it hangs.
    """
    command = [sys.executable, "-P", "-c", _PROBE]
    with contextlib.suppress(subprocess.TimeoutExpired):
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_PROBE_SECONDS)
        if done.returncode == 0:
            return Machine.model_validate_json(done.stdout.splitlines()[-1])
        cause = done.stderr.strip().rpartition("\n")[2].rpartition("Problem: ")[2] or f"status {done.returncode}"
        raise Problem("target_unavailable", f"This machine cannot be described: {cause} Or name a --target.")
    raise Problem("unavailable", "ONNX Runtime hangs while it lists this machine's devices.")


def resolve_request(model: LocalModel | str, machine: Machine | None, options: Mapping[str, Any]) -> ResolveRequest:
    """Return the request for a local model, a name or a digest. Raises `invalid_request`."""
    source = {"model": model} if isinstance(model, str) else model.source_fields()
    request = validated(ResolveRequest, {**options, **source, "machine": machine})
    check_paths(request)
    # Beside a machine, that alias means its CPU and not the server's.
    if request.target == ANY_CPU and machine:
        cpus = [each for each in machine.devices if each.device == "cpu"]
        if cpus:
            request.target, request.machine = None, machine.model_copy(update={"devices": cpus})
    return request


def pull_request(model: str, options: MachineBundleOptions) -> tuple[ResolveRequest, dict[str, Path]]:
    """Return the request for a path, a name or a digest, and the files that the server may ask for, by digest.

    It is for this machine, unless a target is named. That is for any machine, and gets the toolchain's versions.
    """
    local = read_local(Path(model), options.omit) if is_path(model) else None
    stem = Path(model).stem if local else short_name(model)
    if not local and is_digest(model):
        stem = "model"
    fields = options.values_of(MachineBundleOptions) | {"name": options.name or default_name(f"{stem}.onnx")}
    if not options.target and options.toolchain == DEFAULT_TOOLCHAIN:
        del fields["toolchain"]  # the machine's versions decide
    request = resolve_request(local or model, None if options.target else probe_machine(), fields)
    return request, local.by_digest() if local else {}


def build_request(
    model: Place, samples: Place | None, reference: Place | None, options: Mapping[str, Any]
) -> tuple[Build, dict[str, Path]]:
    """Return the request to compile an .onnx, and its files by digest."""
    fields, files = model_fields(model, samples)
    if reference:
        fields["reference"], reference_files = model_fields(reference, None)
        files |= reference_files
    name = options.get("name") or default_name(Path(model).name)
    return validated(Build, {**fields, **options, "name": name}), files


def bundle_request(
    folder: Place, samples: Place | None, options: Mapping[str, Any]
) -> tuple[BundleRequest, dict[str, Path]]:
    """Return the request to compile a folder, or one model with buckets, and its files by digest."""
    if options.get("buckets") and Path(folder).is_file():
        own = dict(options)
        shares = own.pop("share_weights", None)
        build, files = build_request(folder, samples, None, own)
        return folder_of_one(build, shares), files
    fields, files = folder_fields(folder, samples, options)
    return validated(BundleRequest, {**fields, **options}), files


def model_fields(model: Place, samples: Place | None) -> tuple[dict[str, Any], dict[str, Path]]:
    """Return the fields that name a model's files in a request, and the files by digest."""
    return _with_samples(LocalModel.read(Path(model)), samples)


def folder_fields(
    folder: Place, samples: Place | None, options: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Path]]:
    """Return the fields that name a folder's files in a request, and the files by digest."""
    omit = validated(BundleOptions, {"omit": options.get("omit", [])}).omit
    return _with_samples(LocalModel.read_folder(Path(folder), omit), samples)


def _with_samples(local: LocalModel, samples: Place | None) -> tuple[dict[str, Any], dict[str, Path]]:
    fields, files = local.source_fields(), local.by_digest()
    if samples:
        pattern, place = (None, os.fspath(samples)) if local.model else split_scope(os.fspath(samples))
        require_file(path := Path(place))
        digest = sha256_of(path)
        files[digest] = path
        fields["samples"] = {f"{pattern}:{path.name}" if pattern else path.name: digest}
    return fields, files
