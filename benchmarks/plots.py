"""The manual's two plots."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.results import Point

_OURS, _THEIRS = "#0b7285", "#c2410c"


def draw(points: Sequence[Point], folder: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    for name, drawing in (("memory", _memory), ("start", _start)):
        if own := [point for point in points if point.plot == name]:
            figure = Figure(figsize=(7, 3.6), layout="constrained")
            drawing(axes := figure.subplots(), own)
            axes.spines[["top", "right"]].set_visible(False)
            axes.legend(frameon=False)
            with rc_context({"svg.fonttype": "none", "svg.hashsalt": name}):
                figure.savefig(folder / f"{name}.svg", metadata={"Date": None, "Creator": None})


def _memory(axes: Any, points: Sequence[Point]) -> None:
    for label in dict.fromkeys(label for point in points for label in point.values):
        sizes, peaks = zip(
            *((float(p.x) / 1024, p.values[label] / 1024) for p in points if label in p.values), strict=True
        )
        style = "o-" if len(sizes) > 1 else "s"
        axes.plot(sizes, peaks, style, label=label, color=_OURS if label == "epcache" else _THEIRS)
    axes.set(xlabel="model, GiB", ylabel="peak heap, GiB", xlim=0, ylim=0, title="Memory to write a compiled model")


def _start(axes: Any, points: Sequence[Point]) -> None:
    for label, shift, colour in zip(points[0].values, (-0.2, 0.2), (_THEIRS, _OURS), strict=True):
        places = [n + shift for n in range(len(points))]
        axes.bar_label(
            axes.barh(places, [p.values[label] for p in points], 0.4, label=label, color=colour), fmt=" %.2f"
        )
    axes.set_yticks(range(len(points)), [point.x for point in points])
    axes.invert_yaxis()
    axes.set(xlabel="seconds, with imports", title="From an application's start to its session")
