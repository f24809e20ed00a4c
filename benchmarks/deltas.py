"""What a download moves when the machine has a relative of the file."""

import contextlib
import functools
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import subjects, synthetic
from benchmarks.results import MIB, Result
from epcache_client import Client
from tests.support.infrastructure import S3, Site
from tests.support.proxy import Proxy
from tests.support.servers import AVX2, EPCACHE, Server

_SLIM = f"{EPCACHE}-client"
_LAYERS = 32


def run(folder: Path, _rounds: int) -> Iterator[Result]:
    model = next(subjects.real()).path
    with (
        Server(folder / "server") as server,
        Client(server.url) as client,
        contextlib.closing(Proxy(server.url)) as way,
    ):
        client.push(model, "minilm:1", verify="load")
        moved = functools.partial(_moved, folder, [way])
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

    (folder / "s3").mkdir()
    with contextlib.closing(S3(folder / "s3")) as s3, Site(folder, s3=s3) as site:
        store = site.proxy(s3.url)
        server = site.server("signing", redirect_downloads=True, public_store_endpoint=store.url)
        with Client(server.url) as client:
            client.push(model, "minilm:1")
        ways, command = [site.proxy(server.url), store], [*compiling, *_flags(AVX2, 128)]
        yield _moved(folder, ways, "MiniLM given its source, through presigned addresses", 0.08, None, command)


def _moved(
    folder: Path, ways: Sequence[Proxy], name: str, goal: float, earlier: list[str] | None, command: list[str]
) -> Result:
    """All bytes that pass the proxies, both ways, while `command` meets a miss and saves where `earlier` has."""

    def passed() -> int:
        return sum(sum(way.passed.values()) for way in ways)

    with tempfile.TemporaryDirectory(dir=folder) as output, tempfile.TemporaryDirectory(dir=folder) as alone:
        server = ["--server", ways[0].url]
        if earlier:
            subprocess.run([*earlier, *server, "-o", output], capture_output=True, check=True)
        before = passed()
        subprocess.run([*command, *server, "-o", output], capture_output=True, check=True)
        moved = passed() - before
        subprocess.run([*command, *server, "-o", alone], capture_output=True, check=True)
        whole = sum({path.stat().st_ino: path.stat().st_size for path in Path(alone).rglob("*")}.values())
    return Result(f"bytes moved, {name}", "MiB", [moved / MIB], "the whole result", [whole / MIB], goal)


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
