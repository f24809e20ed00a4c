"""Compile one model for one target as a user would, with no samples, and judge the result beside the stock one."""

import shutil
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from benchmarks.real_models import stock
from benchmarks.real_models.catalog import Model
from benchmarks.real_models.measure import Reference
from tests.support.servers import AVX2

TOLERANCES = {AVX2: 0.002, stock.V73: 0.05}


@dataclass
class Verdict:
    result: Literal["right", "wrong", "refused", "skipped"]
    error: float | None = None
    partitions: int = 0
    detail: str = ""


@dataclass
class Trial:
    model: Model
    target: str
    limit: float
    ours: Verdict
    stock: Verdict
    report: dict[str, Any] = field(default_factory=dict)
    ratios: tuple[float, ...] = ()
    """A default miss over one with `verify=load`: with no verdict cached, and then with them."""

    @property
    def extra_partitions(self) -> int:
        return max(0, self.ours.partitions - self.stock.partitions) if self.stock.partitions else 0

    @property
    def fault(self) -> str:
        """How it misses the goal, if it does."""
        may_refuse = self.stock.result != "right" or (self.target == stock.V73 and self.model.qnn_may_refuse)
        if self.ours.result == "wrong":
            return "wrong"
        if self.ours.result == "refused" and not may_refuse:
            return "refused where stock is right"
        # A node that is kept on the CPU explains one cut. One that is rewritten explains none.
        kept = sum(each["action"] != "rewritten" for each in self.report.get("repairs", ()))
        return "more partitions than repairs explain" if self.extra_partitions > kept + self.model.known_faults else ""


def stock_only(model: Model, target: str, reference: Reference) -> Trial:
    limit = reference.limit(TOLERANCES[target], is_half=target == stock.V73)
    partitions, runs, failure = stock.compiled(model, target)
    if failure:
        theirs = Verdict("wrong" if partitions else "refused", None, partitions, failure)
    else:
        theirs = _verdict(reference.error(runs), limit, partitions)
    return Trial(model, target, limit, Verdict("skipped"), theirs)


def run(server: Any, model: Model, target: str, reference: Reference, *, timing: bool) -> Trial:
    trial = stock_only(model, target, reference)
    timing = timing and target == stock.V73
    if timing:
        shutil.rmtree(server.data / "verdicts", ignore_errors=True)
    answer, first = _miss(server, model, target)
    if "code" in answer:
        trial.ours = Verdict("refused", detail=f"{answer['code']}: {answer['detail']}")
        return trial
    trial.report, partitions = answer["report"], answer["report"]["partitions"]
    with tempfile.TemporaryDirectory() as folder:
        try:
            runs = stock.run(model, target, server.save(answer, Path(folder, "artifact")), answer["provider_options"])
            trial.ours = _verdict(reference.error(runs), trial.limit, partitions)
        except stock.StockError as error:
            trial.ours = Verdict("wrong", None, partitions, str(error))
    _delete(server, answer)
    if timing:
        loaded, again = _timed_miss(server, model, target, verify="load"), _timed_miss(server, model, target)
        trial.ratios = (first / loaded, again / loaded) if loaded and again else ()
    return trial


def _verdict(error: float, limit: float, partitions: int) -> Verdict:
    return Verdict("right" if error <= limit else "wrong", error, partitions)


def _miss(server: Any, model: Model, target: str, **query: Any) -> tuple[Any, float]:
    if target == stock.V73:
        query["shape"] = [f"{name}={'x'.join(map(str, shape))}" for name, shape in model.shapes().items() if shape]
    started = time.perf_counter()
    answer = server.post(model.path, target=target, **query).json()
    assert "code" in answer or answer["cache"] == "miss", answer
    return answer, time.perf_counter() - started


def _timed_miss(server: Any, model: Model, target: str, **query: Any) -> float | None:
    answer, seconds = _miss(server, model, target, **query)
    if "code" in answer:
        return None
    _delete(server, answer)
    return seconds


def _delete(server: Any, answer: Any) -> None:
    server.http.delete(f"/v1/artifacts/{answer['key']}").raise_for_status()
