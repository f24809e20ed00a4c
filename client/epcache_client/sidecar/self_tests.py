"""Run the self-tests of a version that has been downloaded, before the application can see it."""

import json
import os
import subprocess
import sys
from pathlib import Path

from epcache_base.problems import Problem
from epcache_client.protocol.builds import Result
from epcache_client.protocol.proof_gaps import least_tolerance
from epcache_client.protocol.verification import least_of
from epcache_client.sidecar.model_folder import InstalledModel
from epcache_client.vendors.interface import ProviderChoice

_SECONDS = 1800


def self_tested(installed: InstalledModel, folder: Path, result: Result) -> InstalledModel:
    """Return the record with what this machine has shown. Raises `output_mismatch` or `load_failed`.

    The tests run in a process of their own, so that a blob cannot crash the sidecar, nor stay in its memory.
    """
    tests = result.self_tests()
    if not tests:
        return installed
    request = json.dumps([str(folder), installed.provider, installed.device, tests, least_tolerance(result)])
    command = [sys.executable, "-P", "-m", __name__]
    try:
        done = subprocess.run(
            command, input=request, capture_output=True, text=True, errors="replace", timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise Problem("load_failed", f"The artifact's self-test does not finish within {_SECONDS} s.") from None
    if done.returncode:
        raise Problem("load_failed", f"The artifact's self-test ends its process, with status {done.returncode}.")
    answer = json.loads(done.stdout.splitlines()[-1])
    if "problem" in answer:
        raise Problem.from_document(answer["problem"])
    tested = installed.model_copy(deep=True)
    models = {path: each for path, each in (tested.models or {}).items() if each}
    for path in models.keys() & answer["passed"]:
        models[path].verified = "outputs"
    if answer["passed"]:
        tested.self_tested = True
        tested.verified = least_of(each.verified for each in models.values()) if models else "outputs"
    return tested


def _main() -> None:
    from epcache_client.sessions.runtime import Runtime
    from epcache_client.sessions.self_tests import run_folders_self_tests

    folder, provider, device, tests, least = json.load(sys.stdin)
    runtime, answer = Runtime(provider), dict[str, object]()
    try:
        has_device = runtime.device_for(provider, device) is not None
        choice = ProviderChoice(provider, device, {})
        answer["passed"] = run_folders_self_tests(runtime, Path(folder), tests, choice, least) if has_device else []
    except Problem as problem:
        answer["problem"] = problem.document()
    print(f"\n{json.dumps(answer)}", flush=True)
    os._exit(0)  # some vendors' libraries crash as they are unloaded


if __name__ == "__main__":
    _main()
