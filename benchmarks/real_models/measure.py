"""How far a result is from the CPU provider's on the source. It shares no code with the product's measure."""

import math
from typing import Any

import numpy as np
import onnxruntime as ort

from benchmarks.real_models.catalog import Model

Runs = list[list[Any]]
"""For each feed, the outputs."""

_NEAR_ZERO = 1e-3
_NOISE_MULTIPLE = 3


class Reference:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._runs = _run_on_cpu(model, ort.GraphOptimizationLevel.ORT_DISABLE_ALL)
        self._noise = 0.0
        if model.noisy_speech:
            self._noise = self.error(_run_on_cpu(model, ort.GraphOptimizationLevel.ORT_ENABLE_ALL))
            assert math.isfinite(self._noise), f"{model.name} needs inputs whose speech has a steady length"

    def limit(self, tolerance: float) -> float:
        """A noisy model is allowed a multiple of the CPU provider's difference from itself, optimised against not."""
        return max(tolerance, _NOISE_MULTIPLE * self._noise)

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
        return [output] if axis is None else list(np.moveaxis(output, axis, 0))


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


def _run_on_cpu(model: Model, level: Any) -> Runs:
    options = ort.SessionOptions()
    options.graph_optimization_level, options.log_severity_level, options.intra_op_num_threads = level, 3, 1
    session = ort.InferenceSession(model.path, options, ["CPUExecutionProvider"])
    return [session.run(None, feed) for feed in model.feeds()]
