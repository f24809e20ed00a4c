"""Run ONNX's operator tests through epcache. Exits with 1 if one is refused or wrong, or too few are compiled."""

import argparse
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import onnx

from benchmarks.conformance import running
from benchmarks.conformance.cases import operator_tests
from tests.support.servers import AVX2, Server

_WHOLLY_COMPILED = {AVX2: 820}


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks.conformance", description=__doc__)
    parser.add_argument("--target", choices=(AVX2, "qnn-htp-v73"), default=AVX2)
    parser.add_argument("--match", default="", metavar="PATTERN", help="Only the tests whose names have it.")
    parser.add_argument("--sample", type=int, metavar="N", help="Only so many, chosen by the seed.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="A line for each test, not only for those that fail.")
    flags = parser.parse_args()
    tests = [test for test in operator_tests() if re.search(flags.match, test.name)]
    tests = running.sample(tests, min(flags.sample or len(tests), len(tests)), flags.seed)
    print(f"{len(tests)} tests of onnx {onnx.__version__}, for {flags.target}", flush=True)
    counts = Counter(dict.fromkeys(("wrong", "refused", "wholly compiled", "partly on the CPU"), 0))
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder, "server")) as server:
        for outcome in running.run(server, flags.target, tests, Path(folder)):
            counts.update({outcome.result: 1, "repaired": outcome.repaired, "compared": outcome.verified == "outputs"})
            if flags.verbose or outcome.result in ("wrong", "refused"):
                print(f"{outcome.test}: {outcome.result}, verified {outcome.verified}. {outcome.detail}", flush=True)
    print(", ".join(f"{count} {name}" for name, count in counts.items()))
    goal = 0 if flags.match or flags.sample else _WHOLLY_COMPILED.get(flags.target, 0)
    sys.exit(bool(counts["wrong"] or counts["refused"] or counts["wholly compiled"] < goal))


if __name__ == "__main__":
    main()
