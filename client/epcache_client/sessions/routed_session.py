"""A session that pads each input to the smallest graph that takes it, and slices the outputs back."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from epcache_client.sessions.runtime import CPU

OpenGraph = Callable[[str], Mapping[str, Any]]
"""Opens the graph at a path, and any that load with it. It gives None for each that the source is to stand in for."""

_REMEMBERED_ROUTES = 1024
_Places = tuple[slice, ...]
_Shapes = tuple[tuple[str, tuple[int, ...]], ...]
_DTYPES = {"tensor(float)": "float32", "tensor(double)": "float64"}


class Value(NamedTuple):
    """As ONNX Runtime's `NodeArg`, which Python cannot make."""

    name: str
    type: str
    shape: list[int | str | None]


class _Route(NamedTuple):
    model: str
    pads: list[tuple[str, list[int], float, _Places]]
    """An input, its padded shape, the padding, and where the real values go."""
    slices: dict[str, _Places]


class RoutedSession:
    """Used as the source's `InferenceSession` is, from any thread. Nothing is opened until an input needs it."""

    def __init__(
        self, described: Mapping[str, Any], provider: str, open_graph: OpenGraph, open_source: Callable[[], Any]
    ) -> None:
        """Route by `described`, which is the model's entry in the `buckets` of `epcache.json`."""
        self._inputs, self._outputs = (
            [Value(each["name"], each["type"], each["shape"]) for each in described[kind]]
            for kind in ("inputs", "outputs")
        )
        self._output_names = [each.name for each in self._outputs]
        self._smallest: str = described["graphs"][0]["model"]
        self._route = functools.lru_cache(_REMEMBERED_ROUTES)(functools.partial(_route, described["graphs"]))
        self._provider = provider
        self._open_graph = open_graph
        self._open_source = open_source
        self._graphs: dict[str, Any] = {}
        self._source: Any = None
        self._graph_lock, self._source_lock = threading.Lock(), threading.Lock()

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """Return the outputs in the source's shapes. Inputs that no graph takes go to the source, on the CPU."""
        feed = {
            name: each if type(each) is np.ndarray else self._array(name, each) for name, each in input_feed.items()
        }
        is_plain = all(type(each) is np.ndarray for each in feed.values())
        route = self._route(tuple((name, each.shape) for name, each in feed.items())) if is_plain else None
        if route is None or (graph := self._graph(route.model)) is None:
            return list(self._source_session().run(output_names, input_feed, run_options))
        for name, shape, value, places in route.pads:
            padded = np.full(shape, value, feed[name].dtype)
            padded[places] = feed[name]
            feed[name] = padded
        names, slices = output_names or self._output_names, route.slices
        outputs = zip(names, graph.run(names, feed, run_options), strict=True)
        return [np.ascontiguousarray(each[slices[name]]) if name in slices else each for name, each in outputs]

    def get_inputs(self) -> list[Value]:
        """Return the source's inputs, with their free shapes."""
        return list(self._inputs)

    def get_outputs(self) -> list[Value]:
        """Return the source's outputs, with their free shapes."""
        return list(self._outputs)

    def get_providers(self) -> list[str]:
        """Return the graphs' provider, and then the CPU's."""
        return [self._provider, CPU]

    def __getattr__(self, name: str) -> Any:
        """Leave the other questions, such as `get_modelmeta`, to the smallest graph."""
        if name.startswith("get_"):
            return getattr(self._graph(self._smallest) or self._source_session(), name)
        raise AttributeError(
            f"A session with buckets has no {name!r}: it has to pad its inputs, which only run() does."
        )

    def _array(self, name: str, given: Any) -> Any:
        """Return a list, a NumPy scalar or a subclass of its array as a plain array, and anything else as it is."""
        if isinstance(given, np.ndarray | np.generic):
            return np.asarray(given)
        kind = next((each.type for each in self._inputs if each.name == name), "")
        if isinstance(given, list) and kind.startswith("tensor(") and kind != "tensor(string)":
            return np.array(given, _DTYPES.get(kind, kind[len("tensor(") : -1]))
        return given

    def _graph(self, model: str) -> Any:
        if model not in self._graphs:
            with self._graph_lock:
                if model not in self._graphs:
                    self._graphs.update(self._open_graph(model))
        return self._graphs[model]

    def _source_session(self) -> Any:
        with self._source_lock:
            if self._source is None:
                self._source = self._open_source()
            return self._source


def _route(graphs: Sequence[Mapping[str, Any]], shapes: _Shapes) -> _Route | None:
    for graph in graphs:
        if (real := _real_sizes(graph, shapes)) is None:
            continue
        pads = []
        for name, shape in shapes:
            described = graph["inputs"][name]
            padded = [
                graph["sizes"].get(dim, size) for dim, size in zip(described["shape"] or shape, shape, strict=True)
            ]
            if padded != list(shape):
                pads.append((name, padded, described["pad"], tuple(map(slice, shape))))
        slices = {name: _kept(rules, real) for name, rules in graph["outputs"].items()}
        return _Route(graph["model"], pads, slices)
    return None


def _real_sizes(graph: Mapping[str, Any], shapes: _Shapes) -> dict[str, int] | None:
    """Return the size that the inputs have for each padded dimension; None if the graph does not take them."""
    real: dict[str, int] = {}
    for name, shape in shapes:
        if name not in graph["inputs"] or len(taken := graph["inputs"][name]["shape"] or []) != len(shape):
            return None
        for dim, size in zip(taken, shape, strict=True):
            if dim in graph["sizes"]:
                if real.setdefault(dim, size) != size or not graph["least"][dim] <= size <= graph["sizes"][dim]:
                    return None
            elif isinstance(dim, int) and dim != size:
                return None
    return real if len(real) == len(graph["sizes"]) else None


def _kept(rules: Sequence[Mapping[str, Any]], real: Mapping[str, int]) -> _Places:
    lengths = {
        rule["axis"]: (real[rule["dim"]] + rule["shift"]) // rule["divide"] * rule["multiply"] + rule["add"]
        for rule in rules
    }
    return tuple(slice(lengths.get(axis)) for axis in range(max(lengths) + 1))
