"""Run epcache and its peers in turn, and print their ratios. Exits with 1 if a goal is missed."""

import argparse
import platform
import re
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from benchmarks import (
    agents,
    budgets,
    chat,
    client_hits,
    deltas,
    fleet,
    folders,
    graphs,
    hits,
    intel_npu,
    matrices,
    memory,
    misses,
    plots,
    routing,
    startup,
    transfers,
    waiting,
)
from benchmarks.results import HEADER, Check, Result
from tests.support import stock

GROUPS: dict[str, Callable[[Path, int], Iterable[Result | Check]]] = {
    "start": startup.run,
    "miss": misses.run,
    "miss-qnn": misses.qnn,
    "matrix": matrices.run,
    "hit": client_hits.run,
    "fleet": fleet.run,
    "bundle-files": fleet.bundle_files,
    "large-index": hits.run,
    "waiting": waiting.run,
    "transfer": transfers.run,
    "delta": deltas.run,
    "graph": graphs.run,
    "memory-real": memory.real_models,
    "memory-synthetic": memory.synthetic_models,
    "memory-qnn": memory.qnn,
    "memory-limits": memory.limits,
    "budget": budgets.every_target,
    "budget-large": budgets.large,
    "folders": folders.run,
    "routing": routing.run,
    "chat": chat.run,
    "chat-fine-tune": chat.fine_tune,
    "chat-3b": chat.large,
    "intel-npu": intel_npu.run,
    "agent": agents.run,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks", description=__doc__)
    parser.add_argument("--only", choices=GROUPS, action="append", help="Repeatable.")
    parser.add_argument("--rounds", type=int, default=5, help="For times. Memory gets fewer, as it hardly varies.")
    parser.add_argument("--plots", type=Path, metavar="DIR", help="Draw the plots of the groups that ran.")
    flags = parser.parse_args()
    cpu = re.findall(r"model name\s*: (.*)", stock.CPU_INFO)
    print(f"{len(cpu)} x {cpu[0]}, Python {platform.python_version()}\n\n{HEADER}", flush=True)
    results: list[Result | Check] = []
    for name in flags.only or GROUPS:
        with tempfile.TemporaryDirectory() as folder:
            for result in GROUPS[name](Path(folder), flags.rounds):
                print(result.row(), flush=True)
                results.append(result)
    if flags.plots:
        plots.draw([each.point for each in results if isinstance(each, Result) and each.point], flags.plots)
    sys.exit(any(each.is_missed for each in results))


if __name__ == "__main__":
    main()
