"""Run real models through epcache. Exits with 1 if one is wrong, or is refused or divided where stock does better."""

import argparse
import contextlib
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.real_models import REPOSITORY, table, trial
from benchmarks.real_models.catalog import SETS, Model
from benchmarks.real_models.measure import Reference
from tests.support.servers import Server


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks.real_models", description=__doc__)
    parser.add_argument("--target", choices=list(trial.TOLERANCES))
    parser.add_argument("--match", default="", metavar="PATTERN", help="Only the models whose names have it.")
    parser.add_argument("--set", choices=list(SETS))
    parser.add_argument("--no-timing", action="store_true", help="Compile each model only once.")
    parser.add_argument("--stock-only", action="store_true", help="Only fill the caches, and show how stock does.")
    parser.add_argument("--verbose", action="store_true", help="Also each failure's detail and each repair's reason.")
    flags = parser.parse_args()
    chosen = [
        (name, model)
        for name in ([flags.set] if flags.set else SETS)
        for model in SETS[name]
        if re.search(flags.match, model.name)
    ]
    if not chosen:
        parser.error("no model matches")
    _fetch([model for _, model in chosen])
    trials: dict[str, list[trial.Trial]] = {name: [] for name, _ in chosen}
    with contextlib.nullcontext() if flags.stock_only else _server() as server:
        print(table.HEADER, flush=True)
        for name, model in chosen:
            reference = Reference(model)
            for target in [flags.target] if flags.target else trial.TOLERANCES:
                if server:
                    done = trial.run(server, model, target, reference, timing=not flags.no_timing)
                else:
                    done = trial.stock_only(model, target, reference)
                trials[name].append(done)
                print(table.row(done), *(table.details(done) if flags.verbose else ()), sep="\n    ", flush=True)
        print("", *(line for name, own in trials.items() for line in table.totals(name, own)), sep="\n")
    sys.exit(any(done.fault for own in trials.values() for done in own))


def _fetch(models: list[Model]) -> None:
    if missing := [model.name for model in models if not model.path.exists()]:
        script = [".tools/real_models/bin/python", "-m", "benchmarks.real_models.fetch_script", *missing]
        for command in (["make", "--silent", "real-model-exporters"], script):
            subprocess.run(command, cwd=REPOSITORY, stdout=sys.stderr, check=True)


@contextlib.contextmanager
def _server() -> Iterator[Any]:
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder)) as server:
        server.http.timeout = None  # the server's own limits end a build
        server.http.get("/v1/targets").raise_for_status()  # so that no timed miss waits for the probe
        yield server


if __name__ == "__main__":
    main()
