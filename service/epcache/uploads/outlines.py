"""Outline models in a child process, so that a server never parses one."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from epcache.config.sandbox import base_policy
from epcache.config.settings import Settings
from epcache.domain.bundle_layout import Outline
from epcache_base.problems import Problem

# Each child may parse a graph of max_graph_size, outside any worker's memory.
_children = threading.Semaphore(2)


def read_outlines(models: Sequence[Path], settings: Settings) -> list[Outline]:
    """Return the outline of each model. The child is confined, and has no secret. Raises `timeout`."""
    arguments = [json.dumps(base_policy(settings)), str(int(settings.max_graph_size))]
    command = [sys.executable, "-P", "-m", "epcache.uploads.weights", *arguments]
    environment = {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),
        "OPENBLAS_NUM_THREADS": "1",
    }
    try:
        with _children:
            child = subprocess.run(
                [*command, *models], env=environment, capture_output=True, timeout=settings.compile_timeout
            )
    except subprocess.TimeoutExpired:
        raise Problem("timeout", "Reading the model took longer than compile_timeout. Raise that limit.") from None
    if child.returncode:
        raise RuntimeError(f"Reading the model ended with status {child.returncode}: {child.stderr[-2000:]!r}")
    return [Outline.model_validate_json(line) for line in child.stdout.splitlines()]
