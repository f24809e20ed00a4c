"""Bytes in and out: beside nginx, beside a copy that hashes, and many at once."""

import hashlib
import os
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks import heap, ours, peers, synthetic
from benchmarks.results import MIB, Result, in_turn
from tests.support.infrastructure import free_ports, program
from tests.support.servers import Server

_SIZE = 512 * MIB
_NGINX = """daemon off; master_process off; pid {folder}/nginx.pid; events {{}}
http {{ access_log off; sendfile on; server {{ listen 127.0.0.1:{port}; root {folder}; }}
client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t; }}"""


def run(folder: Path, rounds: int) -> Iterator[Result]:
    model, (port, other) = synthetic.write_model(folder, _SIZE), free_ports(2)
    (folder / "nginx.conf").write_text(_NGINX.format(folder=folder, port=other))
    command = [program("nginx", "the nginx package"), "-e", "stderr", "-p", str(folder), "-c", "nginx.conf"]
    with Server(folder / "server", port) as server, peers.serving(command, f"http://127.0.0.1:{other}") as nginx:
        answers = {embed: ours.compile_upload(server, model, verify="load", embed=embed) for embed in (False, True)}
        separate, embedded = (server.url + answer["files"][-1]["url"] for answer in answers.values())
        heap.settle(server.process.pid)
        first = [_download(each) for each in (separate, embedded)]
        own, spliced, theirs = in_turn(
            rounds, lambda: _download(separate), lambda: _download(embedded), lambda: _download(f"{nginx}/model.onnx")
        )
        yield Result("download, separate", "MB/s", own, "nginx", theirs, at_least=0.7)
        yield Result("download, embedded", "MB/s", spliced, "nginx", theirs, at_least=0.7)
        peer = [median(theirs)] * 2
        yield Result("a file's first download", "MB/s", first, "nginx", peer, at_least=0.6)

        digests: list[str] = []

        def upload_command() -> list[str]:
            return ours.curl("-o", "/dev/null", "-T", model, f"{server.url}/v1/uploads/{digests[-1]}")

        def copying() -> float:
            with model.open("r+b") as file:
                file.write(os.urandom(8))  # so that the server lacks it
            os.sync()
            started, digest = time.perf_counter(), hashlib.sha256()
            with model.open("rb") as source, (folder / f"copy{len(digests)}").open("wb") as copy:
                while block := source.read(MIB):
                    digest.update(block)
                    copy.write(block)
                copy.flush()
                os.fsync(copy.fileno())
            digests.append(digest.hexdigest())
            return _SIZE / (time.perf_counter() - started) / 1e6

        disk, own = in_turn(rounds, copying, lambda: _speed(upload_command()))
        peer_name = "a copy with SHA-256 and fsync"
        yield Result("upload, until it is on the disk", "MB/s", own, peer_name, disk, at_least=0.9)

    with Server(folder / "server", port) as restarted:
        heap.settle(restarted.process.pid)
        hashed = [_download(each) for each in (separate, embedded)]
    yield Result("a first download after a restart, which is hashed", "MB/s", hashed, "nginx", peer)

    commands = [ours.curl("-o", "/dev/null", url) for url in (separate, embedded)] * 2 + [upload_command()] * 4

    def eight_at_once() -> float:
        # A new process, as the one above would already have the memory that transfers need.
        with Server(folder / "server", port) as new, heap.watch(new.process.pid) as peaks:
            running = [subprocess.Popen(each) for each in commands]
            assert [each.wait() for each in running] == [0] * 8
        return (peaks.root - peaks.idle) / MIB

    (grown,) = in_turn(min(rounds, 2), eight_at_once)
    yield Result("heap of the server, 4 uploads and 4 downloads", "MiB", grown, "allowance", [64] * len(grown), 1)


def _download(url: str) -> float:
    return _speed(ours.curl("-o", "/dev/null", url))


def _speed(command: list[str]) -> float:
    return _SIZE / float(subprocess.check_output([*command, "-w", "%{time_total}"])) / 1e6
