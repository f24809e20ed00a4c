"""Build a model as an artifact is built, and open it as one is opened, to see what the vendor makes of it."""

import contextlib
import io
import secrets
import shutil
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from ep_context.compile.backends import backend_for
from ep_context.compile.backends.interface import Runner, Values, WrongShapeError
from ep_context.compile.backends.openers import opener_for
from ep_context.compile.graph.operators import is_quantised
from ep_context.compile.graph.runtime import RUNTIME_ERRORS, explain
from ep_context.compile.graph.shapes import all_types
from ep_context.compile.hosts import running_host
from ep_context.compile.inputs.capture import open_on_cpu
from ep_context.compile.inputs.samples import Feed
from ep_context.compile.messages import ARTIFACT_MODEL, NO_CUTS, CheckRequest, Cuts, Verdict
from ep_context.compile.partition.artifact import write_assembled
from ep_context.compile.partition.builder import Builder
from ep_context.compile.rewrites.rules import rewrite_nodes
from ep_context.walk import all_nodes, context_nodes
from epcache_base.error_measure import Comparison, difference, size_of

# For one value of one node's output. A sound kernel stays well below these, and a wrong one is far above.
_TOLERANCES = {"f32": 1e-3, "f16": 0.05, "bf16": 0.1, "quantised": 0.1}
_FEW_VALUES = 8
_EMULATED_RUNS = 256
_FILLER_SHAPE = (1, 32, 32, 64)


class Trial(NamedTuple):
    model: Path
    partitions: int
    wrong_shape: str | None


class _Standard(NamedTuple):
    comparison: Comparison
    tolerance: float
    exact: set[str]
    floors: dict[str, float]


class Trials:
    def __init__(self, request: CheckRequest) -> None:
        self.folder = Path(request["model"]["folder"])
        self.backend = backend_for(request["recipe"], request["route"], self.folder)
        self._request = request
        self._precision = request["recipe"]["precision"]
        self._filler: Runner | None = None

    @contextlib.contextmanager
    def build(self, model: onnx.ModelProto, on_cpu: Mapping[str, str], cuts: Cuts = NO_CUTS) -> Iterator[Trial]:
        """Compile `model` into the separate form, whose files last as long as the context."""
        name = f"trial_{secrets.token_hex(6)}"
        try:
            builder = Builder(model, self.backend, name, on_cpu, cuts)
            with contextlib.redirect_stdout(io.StringIO()):
                builder.compile()
            assembled, path = builder.assemble(), (self.folder / name / ARTIFACT_MODEL).absolute()
            partitions = len(context_nodes(assembled.graph.skeleton))
            write_assembled(assembled, self.folder, path)
            wrong_shapes = (str(each) for each in builder.rejections if isinstance(each, WrongShapeError))
            yield Trial(path, partitions, next(wrong_shapes, None))
        finally:
            for left in self.folder.glob("trial_*"):
                if left.is_dir():
                    shutil.rmtree(left)
                else:
                    left.unlink()

    def verdict(
        self, alone: onnx.ModelProto, node: str | None, feeds: Sequence[Feed], *, generated: bool, counts: bool = False
    ) -> Verdict | None:
        """Judge a few nodes that `alone` has by themselves, and the rewrite of the one with the id `node`.

        With `counts`, an output of whole numbers must be exact. Returns None if `feeds` give nothing to judge.
        """
        cases = self._on_cpu(alone, feeds)
        if not cases:
            return None
        quantised = any(map(is_quantised, all_nodes(alone)))
        is_half = any(each.tensor_type.elem_type == onnx.TensorProto.FLOAT16 for each in all_types(alone).values())
        arithmetic = (self._precision, "f16" if is_half else "f32", "quantised" if quantised else "f32")
        comparison = Comparison(generated, self._precision == "f16", each_value=True, is_quantised=quantised)
        tolerance = max(_TOLERANCES[each] for each in arithmetic)
        exact = _whole_outputs([outputs for _, outputs in cases]) if counts else set()
        standard = _Standard(comparison, tolerance, exact, _floors([outputs for _, outputs in cases]))

        self._dirty_device_memory()
        with self.build(alone, {}) as trial:
            # A node that the vendor refuses stays on the CPU anyway, but a wrong shape can hide inside a partition.
            error = self._fault(trial, cases, standard) if trial.partitions else trial.wrong_shape
        if error is None and trial.partitions and not any(np.size(a) for _, out in cases for a in out.values()):
            return None
        if error is None or node is None or not rewrite_nodes(alone, {node}):
            return {"error": error, "rewritten": False}
        with self.build(alone, {}) as trial:
            is_right = trial.partitions == 1 and not self._fault(trial, cases, standard)
        return {"error": error, "rewritten": is_right}

    def _on_cpu(self, model: onnx.ModelProto, feeds: Sequence[Feed]) -> list[tuple[Feed, Values]]:
        """Return the feeds that the CPU provider accepts, with its outputs."""
        cases = []
        with contextlib.suppress(*RUNTIME_ERRORS):
            run = open_on_cpu(model, self.folder)
            for feed in feeds:
                with contextlib.suppress(*RUNTIME_ERRORS):
                    cases.append((feed, run(feed)))
        return cases

    def _dirty_device_memory(self) -> None:
        """Fill an accelerator's own memory, as other models would. A node may count on zeros there."""
        if self.backend.recipe["target"]["device"] == "cpu":
            return
        if self._filler is None:
            x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, _FILLER_SHAPE) for name in "xy")
            graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "filler", [x], [y])
            model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
            with self.build(model, {}) as trial:
                self._filler = opener_for(self.backend, self._request)(trial.model) if trial.partitions else dict
        self._filler({"x": np.full(_FILLER_SHAPE, 77, np.float32)})

    def _fault(self, trial: Trial, cases: Sequence[tuple[Feed, Values]], standard: _Standard) -> str | None:
        try:
            run = opener_for(self.backend, self._request)(trial.model)
        except RUNTIME_ERRORS as error:
            return f"the result does not load: {explain(error)}"
        for feed, expected in cases:
            try:
                actual = run(feed)
            except RUNTIME_ERRORS as error:
                return f"it fails on inputs that the CPU provider accepts: {explain(error)}"
            for number, (name, wanted) in enumerate(expected.items(), 1):
                found = difference(
                    actual[name], wanted, standard.comparison._replace(floor=standard.floors.get(name, 0))
                )
                if name in standard.exact and found["error"] <= standard.tolerance:
                    found = difference(_rounded(actual[name]), _rounded(wanted), standard.comparison)
                if found["error"] > standard.tolerance:
                    which = f"output number {number}" if len(expected) > 1 else "output"
                    return f"its {which} is wrong: {found['description']}"
        return None


def sweep_runs(request: CheckRequest) -> int:
    """Return how many small runs a trial may make."""
    most = running_host(request).max_trial_runs
    return min(most, _EMULATED_RUNS) if request["prover"] == "emulator" else most


def _floors(runs: Sequence[Values]) -> dict[str, float]:
    """Return a tenth of the usual size of each output that has too few values to show its own, as a lone score has."""
    few = [name for name, value in runs[0].items() if isinstance(value, np.ndarray) and value.size < _FEW_VALUES]
    return {name: statistics.median_high(size_of(run[name]) or 0 for run in runs[:_FEW_VALUES]) / 10 for name in few}


def _whole_outputs(runs: Sequence[Values]) -> set[str]:
    """Return the float outputs that hold a count or an index. A mask has only two values, of which one may be huge."""
    floats = {name for name, array in runs[0].items() if array.dtype.kind == "f"}
    seen = {name: np.unique(np.concatenate([run[name].ravel() for run in runs])) for name in floats}
    return {name for name, values in seen.items() if values.size > 2 and np.array_equal(values, _rounded(values))}


def _rounded(values: Any) -> Any:
    return np.rint(np.clip(np.nan_to_num(np.asarray(values, np.float64)), -(2**24), 2**24)).astype(np.int64)
