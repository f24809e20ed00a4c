"""Make the requests for what is on this machine: its models and folders, and the machine itself."""

import contextlib
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from epcache_base.problems import Problem
from epcache_client.local.input_files import Place, Places, Uploads
from epcache_client.local.model import LocalModel, is_path, read_local
from epcache_client.protocol.builds import Build
from epcache_client.protocol.bundles import BundleRequest, folder_of_one
from epcache_client.protocol.input_data import InputKind, require_own_calibration
from epcache_client.protocol.models import BundlePublication, Machine, Publication, ResolveRequest
from epcache_client.protocol.names import is_digest, short_name
from epcache_client.protocol.request_paths import check_paths
from epcache_client.protocol.spec import DEFAULT_TOOLCHAIN, BundleOptions, MachineBundleOptions, default_name, validated
from epcache_client.vendors import ANY_CPU

Inputs = Mapping[InputKind, Places]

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


def read_wanted(
    model: str, omit: Sequence[str], calibration: Places, known: LocalModel | None = None
) -> LocalModel | None:
    """Hash the model or the folder that a machine asks for, with its calibration data; None for a name or a digest."""
    if not is_path(model):
        require_own_calibration(model, calibration)
        return None
    return read_local(Path(model), omit if Path(model).is_dir() else None, {"calibration": calibration}, known)


def pull_request(model: str, options: MachineBundleOptions, calibration: Places) -> tuple[ResolveRequest, Uploads]:
    """Return the request for a path, a name or a digest, and the files that the server may ask for.

    It is for this machine, unless a target is named. That is for any machine, and gets the toolchain's versions.
    """
    local = read_wanted(model, options.omit, calibration)
    stem = Path(model).stem if local else short_name(model)
    if not local and is_digest(model):
        stem = "model"
    fields = options.values_of(MachineBundleOptions) | {"name": options.name or default_name(f"{stem}.onnx")}
    if not options.target and options.toolchain == DEFAULT_TOOLCHAIN:
        del fields["toolchain"]  # the machine's versions decide
    request = resolve_request(local or model, None if options.target else probe_machine(), fields)
    return request, local.uploads() if local else Uploads({})


def build_request(
    model: Place, inputs: Inputs, reference: Place | None, options: Mapping[str, Any]
) -> tuple[Build, Uploads]:
    """Return the request to compile an .onnx, and its files."""
    local = read_local(Path(model), None, inputs)
    fields = local.source_fields()
    if reference:
        other = LocalModel.read(Path(reference))
        fields["reference"], local = other.source_fields(), local._replace(paths=local.paths | other.paths)
    name = options.get("name") or default_name(Path(model).name)
    return validated(Build, {**fields, **options, "name": name}), local.uploads()


def bundle_request(folder: Place, inputs: Inputs, options: Mapping[str, Any]) -> tuple[BundleRequest, Uploads]:
    """Return the request to compile a folder, or one model with buckets, and its files."""
    if options.get("buckets") and Path(folder).is_file():
        of_build = {name: value for name, value in options.items() if name != "share_weights"}
        build, uploads = build_request(folder, inputs, None, of_build)
        return folder_of_one(build, options.get("share_weights")), uploads
    local = _read_folder(folder, inputs, options)
    return validated(BundleRequest, {**local.source_fields(), **options}), local.uploads()


def publication_of(
    model: Place, inputs: Inputs, fields: Mapping[str, Any]
) -> tuple[Publication | BundlePublication, Uploads]:
    """Return the request to name a model or a folder, and its files."""
    if Path(model).is_dir():
        local = _read_folder(model, inputs, fields)
        return validated(BundlePublication, {**local.source_fields(), **fields}), local.uploads()
    local = read_local(Path(model), None, inputs)
    return validated(Publication, {**local.source_fields(), **fields}), local.uploads()


def _read_folder(folder: Place, inputs: Inputs, options: Mapping[str, Any]) -> LocalModel:
    return read_local(Path(folder), validated(BundleOptions, {"omit": options.get("omit", [])}).omit, inputs)
