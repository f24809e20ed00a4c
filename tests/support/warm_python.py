"""Runs each script in a forked child, after the two imports that take longer than most scripts do."""

import json
import os
import runpy
import sys

import numpy  # noqa: F401
import onnxruntime  # noqa: F401

for line in sys.stdin:
    arguments, folder, variables = json.loads(line)
    if not (child := os.fork()):
        os.chdir(folder)
        os.environ.update(variables)
        with open("log", "wb") as log:  # noqa: PTH123
            for stream in (1, 2):
                os.dup2(log.fileno(), stream)
        sys.argv = arguments
        runpy.run_path(arguments[0])
        os._exit(0)
    os.waitpid(child, 0)
    print("ended", flush=True)
