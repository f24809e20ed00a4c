"""How far a result is from the CPU provider's on the source. It shares no code with the product's measure."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from benchmarks.real_models import Feed
from benchmarks.real_models.catalog import Model

Runs = list[list[Any]]
"""For each feed, the outputs."""

_NEAR_ZERO = 1e-3
_NOISE_MULTIPLE, _NUDGES = 3, 8
_BOX_VALUES = 4


class Reference:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._runs = list(map(_open_on_cpu(model.path, ort.GraphOptimizationLevel.ORT_DISABLE_ALL), model.feeds()))

    def limit(self, tolerance: float, *, is_half: bool) -> float:
        """Noisy speech is allowed a multiple of the CPU provider's difference from itself.

        That is optimised against not, and on inputs that are moved by a millionth. For a target of float16, the weights
        are also rounded, as any compiler must.
        """
        if not self._model.noisy_speech:
            return tolerance
        source = _with_half_weights(self._model.path) if is_half else self._model.path
        run, random = _open_on_cpu(source, ort.GraphOptimizationLevel.ORT_ENABLE_ALL), np.random.default_rng(0)
        noise = max(self.error([run(_nudged(feed, random)) for feed in self._model.feeds()]) for _ in range(_NUDGES))
        assert math.isfinite(noise), f"{self._model.name} needs inputs whose speech has a steady length"
        return max(tolerance, _NOISE_MULTIPLE * noise)

    def error(self, runs: Runs) -> float:
        """Return the worst over all outputs and feeds. Another type or shape is an infinite error."""
        errors = [0.0]
        for found, wanted in zip(zip(*runs, strict=True), zip(*self._runs, strict=True), strict=True):
            if [(each.dtype, each.shape) for each in found] != [(each.dtype, each.shape) for each in wanted]:
                return math.inf
            parts = (zip(*map(self._parts, arrays), strict=True) for arrays in (found, wanted))
            errors += map(_error, *parts)
        return max(errors)

    def _parts(self, output: Any) -> list[Any]:
        if self._model.noisy_speech:
            return [_spectrogram(output)]
        axis = self._model.channel_axis
        return [output] if axis is None else np.split(output, [_BOX_VALUES], axis)


def _error(found: tuple[Any, ...], wanted: tuple[Any, ...]) -> float:
    """Of one output, on its worst feed: the relative RMS of floats, or the share of labels that differ."""
    pairs = [(a, b) for a, b in zip(found, wanted, strict=True) if b.size]
    if wanted[0].dtype.kind != "f":
        return max((float(np.mean(a != b)) for a, b in pairs), default=0)
    # A score of 0.001 is read on the scale that the other feeds show, not on its own.
    floor = max([_NEAR_ZERO, *(_rms(b) / 10 for _, b in pairs)])
    errors = (_rms(a.astype(np.float64) - b) / max(_rms(b), floor) for a, b in pairs)
    return max((math.inf if math.isnan(error) else error for error in errors), default=0)


def _rms(array: Any) -> float:
    return math.sqrt(np.mean(np.square(array, dtype=np.float64)))


def _spectrogram(waveform: Any) -> Any:
    """Magnitudes alone, since a listener does not hear phase."""
    frames = np.lib.stride_tricks.sliding_window_view(waveform.ravel(), 512)[::128]
    return np.abs(np.fft.rfft(frames * np.hanning(512)))


def _with_half_weights(path: Path) -> bytes:
    proto, largest = onnx.load(path), np.finfo(np.float16).max
    for tensor in proto.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            rounded = onnx.numpy_helper.to_array(tensor).clip(-largest, largest).astype(np.float16)
            tensor.CopyFrom(onnx.numpy_helper.from_array(rounded.astype(np.float32), tensor.name))
    return proto.SerializeToString()


def _nudged(feed: Feed, random: np.random.Generator) -> Feed:
    floats = {name: array for name, array in feed.items() if array.dtype.kind == "f"}
    return feed | {name: (a * random.normal(1, 1e-6, a.shape)).astype(a.dtype) for name, a in floats.items()}


def _open_on_cpu(source: Path | bytes, level: Any) -> Callable[[Feed], list[Any]]:
    options = ort.SessionOptions()
    options.graph_optimization_level, options.log_severity_level, options.intra_op_num_threads = level, 3, 1
    session = ort.InferenceSession(source, options, ["CPUExecutionProvider"])
    return lambda feed: session.run(None, feed)
