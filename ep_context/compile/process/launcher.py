"""A launcher: `python -P launcher.py BASE PARENT_PID MODULE...` imports the modules once, and forks for each step.

It never reads a model itself, so each step begins as clean as a new interpreter would. Requests come over the socket
that is its standard input. It is run by path, so that a toolchain's interpreter gets this package, `epcache_base` from
the folder BASE, and nothing else.

An emulator does not pass Landlock's calls on. So `launcher.py BASE --confined POLICY COMMAND...` confines itself first,
and then becomes the emulator.
"""

import contextlib
import ctypes
import errno
import faulthandler
import gc
import importlib
import importlib.util
import json
import os
import resource
import signal
import socket
import sys
import time
import traceback
from pathlib import Path
from typing import Any, NoReturn

_STEPS = {
    "probe": "backends.probe",
    "prepare": "passes.step",
    "quantize": "quantise.step",
    "adopt": "quantise.adoption",
    "verdict": "quantise.verdict",
    "converse": "verify.conversation",
    "screen": "verify.screen",
    "compile": "partition.step",
    "prove": "verify.proof",
    "search": "verify.search",
    "self_test": "verify.self_test",
    "scale": "verify.sample_scale",
    "latency": "verify.latency",
    "reference": "verify.quantising_cost",
}
_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15
_IDLE_SECONDS = 900


def _import_package(name: str, folder: Path) -> None:
    spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
    if spec is None or spec.loader is None:
        raise ImportError(f"{name} is not in {folder}")
    sys.modules[spec.name] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)


def _become_step(parent: int, intermediate: int, request: dict[str, Any], output: int, reply: int) -> None:
    """Become a child of `parent`, which watches this step, and die with it. `intermediate` ends at once."""
    while os.getppid() == intermediate:
        time.sleep(0.0005)
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        raise ProcessLookupError("the service has gone, or this system cannot give it an orphan")
    prctl(_PR_SET_NAME, f"epcache-{request['step']}".encode())
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for stream in (1, 2):
        os.dup2(output, stream)
    os.write(reply, str(os.getpid()).encode())
    for descriptor in (output, reply):
        os.close(descriptor)
    os.chdir(request["folder"])
    os.environ.update(request["environment"])
    if policy := request.get("policy"):
        from epcache_base.sandbox import confine

        confine(policy)


def _run(step: str) -> NoReturn:
    from epcache_base.problems import ModelError

    try:
        run = importlib.import_module(f"ep_context.compile.{_STEPS[step]}").run
        answer = {"result": run(json.loads(Path("request.json").read_bytes()))}
    except ModelError as error:
        answer = {"code": error.code, "detail": error.detail}
    except MemoryError as error:
        answer = {"code": "out_of_memory", "detail": f"The {step} step ran out of memory: {error}. Check the shapes."}
    Path("result.json").write_text(json.dumps(answer))
    # Unloading vendor libraries takes time, and some crash while they do it.
    os._exit(0)


def _fork(parent: int, request: dict[str, Any], output: int, reply: int) -> None:
    intermediate = os.fork()
    if intermediate:
        os.waitpid(intermediate, 0)
        return
    status, intermediate = 1, os.getpid()
    try:
        if not os.fork():
            _become_step(parent, intermediate, request, output, reply)
            _run(request["step"])
    except BaseException as error:
        traceback.print_exc()
        status = errno.ENOSPC if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) else 1
    finally:
        os._exit(status)


def main(parent: str, *modules: str) -> None:
    """Import `modules`, then fork a step for each request until the service goes or no more come."""
    # A core dump would hold the user's weights, and be as large.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    gc.disable()  # imports leave nothing to collect
    _import_package("ep_context", Path(__file__).parents[2])
    importlib.import_module("epcache_base.sandbox")
    for module in modules:
        with contextlib.suppress(Exception):  # a step that needs it fails in the same way, and into its own log
            importlib.import_module(f"ep_context.compile.{module}")
    gc.freeze()  # or each step's collector would copy every page
    gc.enable()
    requests = socket.socket(fileno=0)
    requests.settimeout(_IDLE_SECONDS)
    with contextlib.suppress(TimeoutError):
        while True:
            message, descriptors, _, _ = socket.recv_fds(requests, 1 << 16, 2)
            if not message:  # the service has gone
                break
            _fork(int(parent), json.loads(message), *descriptors)
            for descriptor in descriptors:
                os.close(descriptor)
    os._exit(0)


def run_confined(policy: str, *command: str) -> NoReturn:
    """Become `command`, under the policy that is given as JSON."""
    from epcache_base.sandbox import confine

    confine(json.loads(policy))
    os.execvp(command[0], command)


if __name__ == "__main__":
    _import_package("epcache_base", Path(sys.argv[1]))
    if sys.argv[2] == "--confined":
        run_confined(*sys.argv[3:])
    main(*sys.argv[2:])
