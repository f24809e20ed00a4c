"""What padding, choosing a bucket and slicing add to an inference."""

import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import onnxruntime as ort

from benchmarks.results import Result
from epcache_client.sessions.routed_session import RoutedSession
from tests.support import models

_SIZES, _LENGTH, _RUNS = (16, 32), 27, 100
_TEXT = ["batch_size", "sequence_length"]


def run(_folder: Path, rounds: int) -> Iterator[Result]:
    """The graph is MiniLM on the CPU provider, since an emulator is so slow that it would hide any cost."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1  # threads that wait for each other vary by more than routing costs
    graph = ort.InferenceSession(str(models.minilm()), options)
    short, full = models.tokens(_LENGTH), models.tokens(_SIZES[-1])
    rule = {"axis": 1, "dim": _TEXT[1], "shift": 0, "divide": 1, "multiply": 1, "add": 0}
    padding = {
        "least": {_TEXT[1]: 1},
        "inputs": {name: {"shape": [1, _TEXT[1]], "pad": 0} for name in short},
        "outputs": {"last_hidden_state": [rule]},
    }
    described = {
        "inputs": [{"name": name, "type": "tensor(int64)", "shape": _TEXT} for name in short],
        "outputs": [{"name": "last_hidden_state", "type": "tensor(float)", "shape": [*_TEXT, 384]}],
        "graphs": [{"model": str(size), "sizes": {_TEXT[1]: size}, **padding} for size in _SIZES],
    }
    routed = RoutedSession(described, "CPUExecutionProvider", lambda path: {path: graph}, lambda: None)
    assert routed.run(None, short)[0].shape == (1, _LENGTH, 384)
    ours, theirs = [], []
    for _ in range(rounds):  # run by run in turn, since the difference is far below the machine's drift
        pairs = [(_ms(lambda: routed.run(None, short)), _ms(lambda: graph.run(None, full))) for _ in range(_RUNS)]
        ours.append(statistics.median(each for each, _ in pairs))
        theirs.append(statistics.median(each for _, each in pairs))
    yield Result(f"MiniLM at {_LENGTH} tokens, routed", "ms", ours, f"its graph of {_SIZES[-1]}", theirs, 1.05)


def _ms(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return (time.perf_counter() - started) * 1000
