"""Use a server as a user does, with curl."""

import contextlib
import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx

from benchmarks import heap
from tests.support.servers import Server


@contextlib.contextmanager
def fresh_server(folder: Path) -> Iterator[Any]:
    """With an empty cache, and idle."""
    with tempfile.TemporaryDirectory(dir=folder) as own, Server(Path(own)) as server:
        heap.settle(server.process.pid)
        yield server


def curl(*arguments: object) -> list[str]:
    return ["curl", "-sS", "--fail-with-body", "--noproxy", "*", "-H", "Expect:", *map(str, arguments)]


def compile_upload(server: Any, upload: Path, **query: Any) -> Any:
    url = httpx.URL(f"{server.url}/v1/compile", params=query)
    done = subprocess.run(curl("-X", "POST", "-T", upload, url), capture_output=True, check=False)
    assert done.returncode == 0, done.stdout
    return json.loads(done.stdout)


def download(server: Any, answer: Any) -> None:
    for file in answer["files"]:
        received = subprocess.check_output(curl("-o", "/dev/null", "-w", "%{size_download}", server.url + file["url"]))
        assert int(received) == file["size"]
