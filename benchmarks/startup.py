"""How soon an application, the command and the client are ready."""

import functools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import ours, subjects
from benchmarks.results import Point, Result, in_turn
from epcache_client import Client
from epcache_client.vendors import VENDORS
from tests.support import stock
from tests.support.servers import EPCACHE


def run(folder: Path, rounds: int) -> Iterator[Result]:
    real = dict(subjects.real())
    cases: list[tuple[str, Path, str | None, dict[str, int]]] = [
        ("MiniLM, QNN", real["MiniLM"], "qnn-htp-v73", subjects.TOKENS),
        ("ResNet-50, QNN", real["ResNet-50"], "qnn-htp-v73", {}),
    ]
    if stock.IS_INTEL:
        cases += [(f"{name}, OpenVINO", real[name], None, {}) for name in ("MiniLM", "Piper", "ResNet-50", "GPT-2")]
    with ours.fresh_server(folder) as server, Client(server.url) as client:
        for name, model, target, dims in cases:
            answer = client.compile(model, target=target or "openvino-cpu", dims=dims, verify="load")
            session = {
                "server": server.url,
                "strict": True,
                "target": target,
                "dims": dims,
                "verify": "load",
                "cache_dir": str(folder / "c"),
            }
            asked = {
                "session": session,
                "package": VENDORS[answer.provider].package,
                "options": answer.provider_options,
            }
            start = functools.partial(_application, asked)
            start("client", model)
            own, bare = in_turn(
                2 * rounds,
                functools.partial(start, "client", model),
                functools.partial(start, "bare", client.save(answer, folder)),
            )
            (source,) = in_turn(min(rounds, 3), functools.partial(start, "bare", model))
            point = Point(
                "start", name, {"from the source": statistics.median(source), "with epcache": statistics.median(own)}
            )
            yield Result(f"`session()` from its cache, {name}", "s", own, "bare load", bare, 1.1, point=point)
            yield Result("the same", "s", own[: len(source)], "from the source", source)
            if model == real["MiniLM"] and target:
                alone = {"target": target, "dims": dims, "cache_dir": str(folder / "alone")}
                first = _application(asked | {"session": alone}, "client", model)
                peer = [statistics.median(source)]
                yield Result("the same with no server: the first start", "s", [first], "from the source", peer)

    server_import, helping, importing = in_turn(
        2 * rounds,
        # As `epcache serve` does.
        lambda: _seconds(sys.executable, "-c", "import epcache.cli.processes"),
        lambda: _seconds(EPCACHE, "--help"),
        lambda: _seconds(sys.executable, "-c", "from epcache_client import Client, session"),
    )
    yield Result("`epcache --help`", "s", helping, "importing the server", server_import, 0.3)
    yield Result("importing `Client` and `session`", "s", importing, "importing the server", server_import, 0.3)


def _application(asked: dict[str, Any], way: str, model: Path) -> float:
    command = [
        sys.executable,
        "-P",
        str(Path(__file__).with_name("start_script.py")),
        way,
        str(model),
        json.dumps(asked),
    ]
    return float(subprocess.check_output(command, stderr=subprocess.DEVNULL).split()[-1])


def _seconds(*command: str) -> float:
    started = time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - started
