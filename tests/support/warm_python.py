"""Runs scripts, each in a forked child. Under emulation, these two imports take longer than most scripts do."""

import json
import os
import runpy
import sys

import numpy  # noqa: F401
import onnxruntime  # noqa: F401

for line in sys.stdin:
    arguments, folder, variables = json.loads(line)
    if child := os.fork():
        os.waitpid(child, 0)
        print("ended", flush=True)
        continue
    os.chdir(folder)
    os.environ.update(variables)
    log = os.open("log", os.O_WRONLY | os.O_CREAT)
    for stream in (1, 2):
        os.dup2(log, stream)
    sys.argv = arguments
    runpy.run_path(arguments[0])
    os._exit(0)
