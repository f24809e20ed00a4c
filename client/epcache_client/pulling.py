"""What `pull` asks for, in both commands."""

import contextlib
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from epcache_client.api import checked
from epcache_client.builtin_targets import ANY_CPU
from epcache_client.local_model import LocalModel, is_path
from epcache_client.model_wire import Machine, ResolveRequest
from epcache_client.names import is_digest, short_name
from epcache_client.problems import Problem
from epcache_client.wire import DEFAULT_TOOLCHAIN, Options, default_name

_PROBE_SECONDS = 300
_PROBE = "import os, epcache_client as c; print('\\n' + c.this_machine().model_dump_json(), flush=True); os._exit(0)"


def probe_machine() -> Machine:
    """In a process of its own, so that this one loads no vendor's library."""
    command = [sys.executable, "-P", "-c", _PROBE]
    with contextlib.suppress(subprocess.TimeoutExpired):
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_PROBE_SECONDS)
        if done.returncode == 0:
            return Machine.model_validate_json(done.stdout.splitlines()[-1])
        cause = done.stderr.strip().rpartition("\n")[2].rpartition("Problem: ")[2] or f"status {done.returncode}"
        raise Problem("target_unavailable", f"This machine cannot be described: {cause} Or name a --target.")
    raise Problem("unavailable", "ONNX Runtime hangs while it lists this machine's devices.")


def wish_for(model: LocalModel | str, machine: Machine | None, choices: Mapping[str, Any]) -> ResolveRequest:
    source = {"model": model} if isinstance(model, str) else {"model": model.model, "files": model.files}
    wish = checked(ResolveRequest, {**choices, **source, "machine": machine})
    # Beside a machine, that alias means its CPU and not the server's.
    if wish.target == ANY_CPU and machine and (own := [each for each in machine.devices if each.device == "cpu"]):
        wish.target, wish.machine = None, machine.model_copy(update={"devices": own})
    return wish


def wish_from_flags(model: str, target: str | None, options: Options) -> tuple[ResolveRequest, dict[str, Path]]:
    """For a path, a name or a digest. Also returns the files that the server may ask for, by digest.

    A named target is for any machine, and gets the versions of the toolchain.
    """
    local = LocalModel.read(Path(model)) if is_path(model) else None
    stem = Path(model).stem if local else "model" if is_digest(model) else short_name(model)
    choices = options.model_dump(include={"dims", "shapes", "options", "precision", "embed", "cpu", "require"})
    choices |= {"target": target, "name": options.name or default_name(f"{stem}.onnx")}
    if options.toolchain != DEFAULT_TOOLCHAIN:
        choices["toolchain"] = options.toolchain
    return wish_for(local or model, None if target else probe_machine(), choices), local.by_digest() if local else {}
