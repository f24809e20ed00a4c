"""A forked child has none of its parent's threads, and must not wait for what they held."""

import json
import os
import subprocess
import sys

import pytest

from support import forking_application, models

MOMENTS = {"reading": ("import", "mmap"), "importing": ("import", "httpx._client"), "saving": ("os.rename", "entries")}


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_child_gets_the_artifact_that_its_parent_is_still_fetching(server, tmp_path, moment):
    path = models.saved(models.dense(), tmp_path / "m.onnx")
    arguments = {"server": server.url, "target": "qnn-htp-v73", "dims": {"batch": 2}, "cache_dir": str(tmp_path)}
    command = [sys.executable, "-P", forking_application.__file__, *MOMENTS[moment], path, json.dumps(arguments)]
    # Freed memory is overwritten, so that a provider which reads it crashes every time.
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"MALLOC_PERTURB_": "165"})
    assert done.returncode == 0, done.stderr
    assert "Exception ignored" not in done.stderr  # as when a fork hook releases a lock that it never took
    # A fork waits only until the first request, so nothing may be imported after it.
    assert json.loads(done.stdout.rpartition("FACTS")[2]) == {"status": 0, "late_imports": []}, done.stderr
