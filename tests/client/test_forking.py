"""A forked child has none of its parent's threads, and must not wait for what they held."""

import json
import os
import subprocess
import sys

import pytest

from support import forking_application, models

FUNCTIONS = {
    "reading": "epcache_client.files.sha256_of",
    "importing": "httpx._client.<module>",
    "serializing": "pydantic.main.model_dump",
    "resolving": "socket.getaddrinfo",
    "parsing": "epcache_client.connection.parse",
    "saving": "epcache_client.transfers.save_files",
}
WAITS = {"sending": "httpcore._backends.sync.write", "receiving": "httpcore._backends.sync.read"}


def facts_of(scenario, function, server, folder):
    path = models.saved(models.dense(), folder / "m.onnx")
    arguments = {"server": server.url, "target": "qnn-htp-v73", "dims": {"batch": 2}, "cache_dir": str(folder)}
    command = [sys.executable, "-P", forking_application.__file__, scenario, function, path, json.dumps(arguments)]
    # Freed memory is overwritten, so that a provider which reads it crashes every time.
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"MALLOC_PERTURB_": "165"})
    assert done.returncode == 0, done.stderr
    assert "Exception ignored" not in done.stderr  # as when a fork hook fails
    return json.loads(done.stdout.rpartition("FACTS")[2]), done.stderr


@pytest.mark.parametrize("moment", FUNCTIONS)
def test_a_child_gets_the_artifact_that_its_parent_is_still_fetching(server, tmp_path, moment):
    facts, errors = facts_of("at_work", FUNCTIONS[moment], server, tmp_path)
    assert facts == {"status": 0, "unguarded": []}, errors


@pytest.mark.parametrize("moment", WAITS)
def test_a_fork_does_not_wait_for_the_server(server, tmp_path, moment):
    facts, errors = facts_of("stalled", WAITS[moment], server, tmp_path)
    assert facts == {"status": 0}, errors
