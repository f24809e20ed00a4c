"""A forked child has none of its parent's threads, and must not wait for what they held."""

import json
import os
import socket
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
UNFINISHED_ANSWERS = {
    "silent": b"",
    "stalled": b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\n{",
}


def application(tmp_path, url, *arguments):
    path = models.saved(models.dense(), tmp_path / "m.onnx")
    keywords = {"server": url, "target": "qnn-htp-v73", "dims": {"batch": 2}, "cache_dir": str(tmp_path)}
    command = [sys.executable, "-P", forking_application.__file__, *arguments, path, json.dumps(keywords)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    # Freed memory is overwritten, so that a provider which reads it crashes every time.
    return subprocess.Popen(command, text=True, env=os.environ | {"MALLOC_PERTURB_": "165"}, **pipes)


def expect(process, **facts):
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    assert "Exception ignored" not in errors  # as when a fork hook fails
    assert json.loads(output.rpartition("FACTS")[2]) == facts, errors


@pytest.mark.parametrize("moment", FUNCTIONS)
def test_a_child_gets_the_artifact_that_its_parent_is_still_fetching(server, tmp_path, moment):
    expect(application(tmp_path, server.url, "during", FUNCTIONS[moment]), status=0, unguarded_imports=[])


@pytest.mark.parametrize("answer", UNFINISHED_ANSWERS)
def test_a_fork_does_not_wait_for_the_server(tmp_path, answer):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(240)
        process = application(tmp_path, f"http://127.0.0.1:{listener.getsockname()[1]}", "when_told")
        with listener.accept()[0] as connection:
            connection.sendall(UNFINISHED_ANSWERS[answer])
            expect(process, status=0, fetching=True)
