"""Judge an artifact in the stock runtime, by a measure that shares no code with the product's."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.conformance.cases import OperatorTest
from tests.support import stock

_AS_AVX2 = {"ONEDNN_MAX_CPU_ISA": "AVX2"}
_LARGEST_HALF = 65504
_TOLERANCES = {"f32": 1e-3, "f16": 5e-2}


class Judge:
    """One process runs many artifacts, since it takes longer to start than to run one."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None

    def find_damage(self, test: OperatorTest, model: Path, answer: dict[str, Any]) -> str | None:
        """Return how the artifact is wrong on the test's own inputs."""
        values = model.with_name("values.pickle")
        values.write_bytes(pickle.dumps(test.feed))
        if error := self._run(answer["provider"], [str(model), answer["provider_options"], str(values)]):
            return error
        is_half = answer["provider"] == stock.QNN
        rounds = any(
            node.op_type.endswith("QuantizeLinear") or "QLinear" in node.op_type for node in test.model.graph.node
        )
        outputs = pickle.loads(values.read_bytes())

        def first_difference(expected: list[Any]) -> str | None:
            pairs = zip(outputs, expected, strict=True)
            return next(filter(None, (difference(*pair, is_half=is_half, rounds=rounds) for pair in pairs)), None)

        fault = first_difference(test.expected)
        if fault and is_half and (rounded := test.expected_in_float16()) and not first_difference(rounded):
            return None
        return fault

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None

    def _run(self, provider: str, request: list[Any]) -> str | None:
        if self._process is None:
            launcher = stock.launcher_for(provider)
            self._process = subprocess.Popen(
                [*launcher, sys.executable, "-P", Path(__file__).with_name("stock_script.py"), provider],
                env=os.environ | _AS_AVX2,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
            )
        assert self._process.stdin and self._process.stdout
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if reply := self._process.stdout.readline():
            error: str | None = json.loads(reply)
            return error
        self.close()
        return "the stock runtime crashes"


def difference(found: Any, wanted: Any, *, is_half: bool, rounds: bool) -> str | None:
    """Floats are held to a share of each value plus the output's RMS; all else must be equal.

    Where an operator `rounds` floats to integers, a tie may fall either way by a float's last bit.
    """
    if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
        return f"{found.dtype}{list(found.shape)} instead of {wanted.dtype}{list(wanted.shape)}"
    if rounds and wanted.dtype.kind in "iu":
        wrong = np.asarray(np.abs(found.astype(np.int64) - wanted) > 1)
    elif wanted.dtype.kind != "f":
        wrong = np.asarray(found != wanted)
    else:
        tolerance = _TOLERANCES["f16" if is_half or wanted.dtype == np.float16 else "f32"]
        found, wanted = found.astype(np.float64), wanted.astype(np.float64)
        in_range = np.abs(wanted) <= (_LARGEST_HALF if is_half else np.finfo(np.float32).max)
        size = float(np.sqrt(np.mean(np.square(wanted[in_range])))) if in_range.any() else 0
        floor = float(np.finfo(np.float16 if is_half else np.float32).smallest_normal)
        wrong = ~np.isclose(found, wanted, tolerance, max(tolerance * size, floor), equal_nan=True)
        wrong = np.asarray(wrong & in_range if is_half else wrong)
    return f"{found[wrong].flat[0]} instead of {wanted[wrong].flat[0]}" if wrong.any() else None
