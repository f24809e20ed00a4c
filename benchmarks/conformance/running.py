"""Send operator tests to a server as a user would, with default options, and sort the results."""

import contextlib
import random
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from benchmarks.conformance.cases import OperatorTest
from benchmarks.conformance.judge import Judge


class Outcome(NamedTuple):
    test: str
    result: Literal["wholly compiled", "partly on the CPU", "refused", "wrong"]
    verified: str
    repaired: bool
    detail: str


def sample(tests: Iterable[OperatorTest], size: int, seed: int) -> list[OperatorTest]:
    return sorted(random.Random(seed).sample(list(tests), size), key=lambda test: test.name)


def run(server: Any, target: str, tests: Iterable[OperatorTest], folder: Path) -> Iterator[Outcome]:
    with contextlib.closing(Judge()) as judge:
        for test in tests:
            answer = server.post(test.model, target=target).json()
            if "code" in answer:
                yield Outcome(test.name, "refused", "none", False, f"{answer['code']}: {answer['detail']}")
                continue
            report, fault = answer["report"], judge.find_damage(test, server.save(answer, folder / test.name), answer)
            shutil.rmtree(folder / test.name)
            reasons = "; ".join(f"{each['operator']}: {each['reason']}" for each in report["cpu_operators"])
            yield Outcome(
                test.name,
                "wrong" if fault else "partly on the CPU" if report["nodes_on_cpu"] else "wholly compiled",
                report["proof"]["verified"],
                bool(report["repairs"]),
                fault or reasons,
            )
