"""Run one step: `python -P __main__.py PARENT_PID STEP REQUEST.json RESULT.json`.

It is run by path, so that a toolchain's interpreter gets this package and nothing else of the service's.
"""

import ctypes
import errno
import faulthandler
import importlib
import importlib.util
import json
import os
import resource
import signal
import sys
from pathlib import Path

_STEPS = {
    "probe": "compilers.probe",
    "prepare": "prepare.pipeline",
    "compile": "compilers.build",
    "prove": "verify.proof",
}
_PR_SET_PDEATHSIG = 1


def _die_with(parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        sys.exit("the parent has already gone")


def _import_own_package() -> None:
    spec = importlib.util.spec_from_file_location("ep_context", Path(__file__).parents[1] / "__init__.py")
    if spec is None or spec.loader is None:
        raise ImportError("ep_context is not where this file is")
    sys.modules[spec.name] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)


def main(parent: str, step: str, request: str, result: str) -> None:
    _die_with(int(parent))
    # A core dump would hold the user's weights, and be as large.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    _import_own_package()
    from ep_context.errors import ModelError

    try:
        run = importlib.import_module(f"ep_context.{_STEPS[step]}").run
        answer = {"result": run(json.loads(Path(request).read_bytes()))}
    except ModelError as error:
        answer = {"code": error.code, "detail": error.detail}
    except MemoryError as error:
        answer = {"code": "out_of_memory", "detail": f"The {step} step ran out of memory: {error}. Check the shapes."}
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        os._exit(errno.ENOSPC)
    Path(result).write_text(json.dumps(answer))
    # Unloading vendor libraries takes time, and some crash while they do it.
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
