"""Time an inference, on a worker or on an agent."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

_MIN_RUNS, _USUAL_RUNS, _MAX_RUNS = 3, 5, 50
_USUAL_SHARE = 0.025
"""Of the time that is allowed, this much is used unless the usual number of runs needs more."""


class Median(NamedTuple):
    seconds: float
    runs: int


def median_time(
    run: Callable[[], object], seconds: float, clock: Callable[[], float] = time.perf_counter
) -> Median | None:
    """Return the median time of several runs after one that warms up; None if `seconds` do not allow that."""
    started, times = clock(), list[float]()
    while len(times) <= _MAX_RUNS:
        before = clock()
        run()
        times.append(clock() - before)
        spent, runs = clock() - started, len(times) - 1
        # The first run also allocates and picks kernels, so it says little of the others.
        if 0 < runs < _MIN_RUNS and spent + (_MIN_RUNS - runs) * times[-1] > seconds:
            return None
        is_enough = runs >= _USUAL_RUNS and spent >= seconds * _USUAL_SHARE
        if is_enough or (runs >= _MIN_RUNS and spent + 2 * times[-1] > seconds):
            break
    return Median(statistics.median(times[1:]), len(times) - 1)
