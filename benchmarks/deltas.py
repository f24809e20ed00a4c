"""What a download moves when the machine has a relative of the file, and what it costs when it has none."""

import contextlib
import functools
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks import ours, subjects, synthetic
from benchmarks.results import MIB, Result
from epcache_client import Client, ResolveRequest
from tests.support.infrastructure import S3, Site
from tests.support.proxy import Proxy
from tests.support.servers import AVX2, EPCACHE, Server

_BEFORE_DELTAS = "047dbc3"
_PEER = f"release {_BEFORE_DELTAS}"
_SLIM = f"{EPCACHE}-client"
_LAYERS = 32
_UNRELATED_FILES = 4

_Variables = Mapping[str, str]


def run(folder: Path, rounds: int) -> Iterator[Result]:
    model, released = next(subjects.real()).path, _unpack_release(folder / "release")
    with (
        Server(folder / "server") as server,
        Client(server.url) as client,
        contextlib.closing(Proxy(server.url)) as way,
    ):
        client.push(model, "minilm:1", verify="load")
        moved = functools.partial(_moved, folder, released, [way])
        compiling = [EPCACHE, "compile", str(model), "--verify", "load"]
        pulling = [_SLIM, "pull", "minilm:1"]
        yield moved("MiniLM on OpenVINO, given its source", 0.08, None, [*compiling, *_flags(AVX2, 128)])
        yield moved("the same, embedded", 0.08, None, [*compiling, *_flags(AVX2, 64), "--embed"])
        variants = [[*pulling, *_flags(AVX2, length)] for length in (128, 32)]
        yield moved("MiniLM on OpenVINO, given another length", 0.08, *variants)
        variants = [[*pulling, *_flags(target, 128)] for target in ("qnn-htp-v73", "qnn-htp-v75")]
        yield moved("MiniLM on QNN v75, given v73", 0.03, *variants)
        _push_fine_tune(client, folder / "tuned")
        variants = [[_SLIM, "sidecar", f"tuned:{version}", "--once", "--target", AVX2] for version in (1, 2)]
        yield moved(f"a fine-tune that changed one layer of {_LAYERS}, by the sidecar", 0.06, *variants)
        yield from _with_nothing_to_reuse(folder, released, server, model, rounds)

    (folder / "s3").mkdir()
    with contextlib.closing(S3(folder / "s3")) as s3, Site(folder, s3=s3) as site:
        store = site.proxy(s3.url)
        server = site.server("signing", redirect_downloads=True, public_store_endpoint=store.url)
        with Client(server.url) as client:
            client.push(model, "minilm:1")
        ways, command = [site.proxy(server.url), store], [*compiling, *_flags(AVX2, 128)]
        yield _moved(
            folder, released, ways, "MiniLM given its source, through presigned addresses", 0.08, None, command
        )


def _moved(
    folder: Path,
    released: _Variables,
    ways: Sequence[Proxy],
    name: str,
    goal: float,
    earlier: list[str] | None,
    command: list[str],
) -> Result:
    """All bytes that pass the proxies, both ways, while `command` saves where `earlier` has. Ours meets a miss."""

    def passed() -> int:
        return sum(sum(way.passed.values()) for way in ways)

    def measure(variables: _Variables) -> float:
        with tempfile.TemporaryDirectory(dir=folder) as output:
            place = ["--server", ways[0].url, "-o", output]
            if earlier:
                subprocess.run([*earlier, *place], env=variables, capture_output=True, check=True)
            before = passed()
            subprocess.run([*command, *place], env=variables, capture_output=True, check=True)
            return (passed() - before) / MIB

    return Result(f"bytes moved, {name}", "MiB", [measure(os.environ)], _PEER, [measure(released)], goal)


def _with_nothing_to_reuse(
    folder: Path, released: _Variables, server: Any, model: Path, rounds: int
) -> Iterator[Result]:
    """The seconds of `Client.save`. Every round has a new artifact, which the server has not yet described."""
    output, lengths = folder / "output", iter(range(129, 512))
    output.mkdir()

    def seconds(variables: _Variables, source: str, options: dict[str, Any]) -> float:
        os.sync()  # or one's fsync would wait for what the other wrote
        there = set(output.iterdir())
        script = [sys.executable, "-P", str(Path(__file__).with_name("save_script.py"))]
        printed = subprocess.check_output([*script, server.url, source, json.dumps(options), output], env=variables)
        for path in set(output.iterdir()) - there:
            path.unlink()
        return float(printed)

    def compared(name: str, source: str, target: str) -> Result:
        own, theirs = list[float](), list[float]()
        for number in range(rounds):
            dims = subjects.TOKENS | {"sequence_length": next(lengths)}
            options: dict[str, Any] = {"target": target, "dims": dims, "verify": "load"}
            with Client(server.url) as client:
                result = client.resolve(ResolveRequest(model="minilm:1", **options))
            ours.download(server, result.model_dump())  # the first download is slower, whoever makes it
            turns = [(own, dict(os.environ)), (theirs, dict(released))]
            for values, variables in reversed(turns) if number % 2 else turns:
                values.append(seconds(variables, source, options))
        return Result(name, "s", own, _PEER, theirs, 1.05)

    yield compared("a download with nothing to reuse, MiniLM on OpenVINO", "minilm:1", AVX2)
    yield compared("the same on QNN, whose blob shares nothing with the source at hand", str(model), "qnn-htp-v73")
    for number in range(_UNRELATED_FILES):
        (output / f"other{number}.bin").write_bytes(os.urandom(model.stat().st_size))
    yield compared(f"the same on OpenVINO, beside {_UNRELATED_FILES} unrelated files of its size", "minilm:1", AVX2)


def _flags(target: str, length: int) -> list[str]:
    return ["--target", target, "--dim", "batch_size=1", "--dim", f"sequence_length={length}"]


def _push_fine_tune(client: Client, folder: Path) -> None:
    """Pushes `tuned:1`, and as `tuned:2` the same with one layer of another seed."""
    model = synthetic.write_model(folder, _LAYERS * synthetic.LAYER_BYTES, "external").with_name("model.onnx")
    client.push(model, "tuned:1", verify="load")
    synthetic.write_model(folder / "layer", synthetic.LAYER_BYTES, "external", seed=1)
    with (folder / "weights.bin").open("r+b") as weights:
        weights.seek(_LAYERS // 2 * synthetic.LAYER_BYTES)
        weights.write((folder / "layer" / "weights.bin").read_bytes())
    client.push(model, "tuned:2", verify="load")
    shutil.rmtree(folder)


def _unpack_release(folder: Path) -> _Variables:
    """Returns the environment in which the commands and the client are those of the release."""
    archive = subprocess.check_output(["git", "archive", _BEFORE_DELTAS], cwd=Path(__file__).parents[1])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return {**os.environ, "PYTHONPATH": os.pathsep.join(str(folder / part) for part in (".", "service", "client"))}
