"""Runs scripts after the two imports that, under emulation, take longer than most scripts do.

Each runs in a forked child. With `--in-place` they share this process, and so the code that an emulator has translated,
until one fails.
"""

import gc
import json
import os
import runpy
import sys

import numpy  # noqa: F401
import onnxruntime  # noqa: F401

replies, in_place = os.dup(1), "--in-place" in sys.argv
for line in sys.stdin:
    arguments, folder, variables = json.loads(line)
    if not in_place and (child := os.fork()):
        os.waitpid(child, 0)
    else:
        os.chdir(folder)
        os.environ.update(variables)
        with open("log", "wb") as log:  # noqa: PTH123
            for stream in (1, 2):
                os.dup2(log.fileno(), stream)
        sys.argv = arguments
        runpy.run_path(arguments[0])
        if not in_place:
            os._exit(0)
        gc.collect()
    os.write(replies, b"ended\n")
