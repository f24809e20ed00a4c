"""Open an artifact for a check: whole, or piece by piece if its provider has no device or it would not fit at once."""

import functools
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
from onnx import numpy_helper

from ep_context import attributes, tensors
from ep_context.compile.backends import vendor_for
from ep_context.compile.backends.interface import Backend, Runner, Values
from ep_context.compile.graph.cutter import Cutter
from ep_context.compile.graph.defaults import remove_defaults
from ep_context.compile.graph.runtime import cpu_session, run_session
from ep_context.compile.graph.shapes import type_of, types_agree
from ep_context.compile.hosts import running_host
from ep_context.compile.messages import ARTIFACT_MODEL, CheckRequest
from ep_context.forms import BLOB
from ep_context.signature import describe_type, value_types
from ep_context.walk import all_tensors, context_nodes, is_context
from epcache_base.memory import release_freed_memory

_Opener = Callable[[Path], Runner]


def opener_for(backend: Backend, request: CheckRequest) -> _Opener:
    """Return what loads an artifact from its own files."""
    whole = backend.opener(request["prover"], running_host(request))
    if not request.get("one_at_a_time"):
        return whole
    return lambda model: Piecewise(model, functools.partial(_Part, whole, model.parent), one_at_a_time=True)


def open_timed(load: Callable[[], Runner]) -> tuple[Runner, float]:
    """Return what `load` does, and how long it took. A runner's own `load_seconds` leave out the way to its host."""
    started = time.perf_counter()
    runner = load()
    return runner, getattr(runner, "load_seconds", time.perf_counter() - started)


def _runs_of(nodes: Sequence[onnx.NodeProto]) -> list[list[int]]:
    """Return the indices of an artifact's nodes, in the shortest runs that load apart.

    A run has only nodes for the CPU, or else it reaches from the first to the last context node that need one blob.
    """
    runs: list[list[int]] = []
    on_cpu, blob = list[int](), None
    for index, node in enumerate(nodes):
        if not is_context(node):
            on_cpu.append(index)
            continue
        named = attributes.text(node, BLOB)
        is_alone = vendor_for(attributes.text(node, "source")).names_blob_in_every_node
        if runs and named in ("", blob) and not is_alone:
            runs[-1] += [*on_cpu, index]
        else:
            runs, blob = [*runs, on_cpu, [index]], named
        on_cpu = []
    return [run for run in (*runs, on_cpu) if run]


class Piecewise:
    """A `Runner`. The CPU provider runs the nodes between the compiled runs, with their weights mapped."""

    def __init__(self, model: Path, load_compiled: Callable[[onnx.ModelProto], Runner], *, one_at_a_time: bool) -> None:
        """Load every run, by `load_compiled` if it has a blob. With `one_at_a_time`, each is freed before the next."""
        self._folder = model.parent
        self._load_compiled = load_compiled
        self._one_at_a_time = one_at_a_time
        whole = onnx.load(model, load_external_data=False)
        self._defaults = self._arrays(remove_defaults(whole.graph))
        self._cutter = Cutter(whole)
        # A weight's DequantizeLinear goes along with its reader, or all weights would be widened at the start.
        self._cutter.find_constants(excluding=self._fixed_nodes())
        runs = ([index for index in run if index not in self._cutter.constant] for run in _runs_of(self._cutter.nodes))
        self._runs = [run for run in runs if run]
        self._types = value_types(self._cutter.model.graph)
        self._loaded: dict[int, Runner] = {}
        self.load_seconds = 0.0
        for run in self._runs:
            self._loaded[run[0]], seconds = open_timed(functools.partial(self._load, run))
            self.load_seconds += seconds
            self._make_room()

    def __call__(self, feed: Mapping[str, Any]) -> Values:
        """Run the partitions and the CPU's nodes in turn, and return values that include every output."""
        cutter, values = self._cutter, {**self._defaults, **feed, **self._constant_outputs()}
        for run in self._runs:
            inputs = {name: values[name] for name in cutter.boundary(run)[0]}
            outputs = (self._loaded.get(run[0]) or self._load(run))(inputs)
            if is_context(cutter.nodes[run[0]]):
                self._check_types(outputs)
            values.update(outputs)
            for name in inputs:
                if name not in cutter.graph_outputs and cutter.readers[name][-1] <= run[-1]:
                    del values[name]
            self._make_room()
        return values

    def _fixed_nodes(self) -> set[int]:
        """Return the nodes that must run in their own place, even if they depend on weights alone."""
        cutter = self._cutter
        contexts = {index for index, node in enumerate(cutter.nodes) if is_context(node)}
        needed = cutter.graph_outputs.union(*(cutter.reads[index] for index in contexts))
        return contexts | {cutter.maker[name] for name in needed if name in cutter.maker}

    def _make_room(self) -> None:
        if self._one_at_a_time:
            self._loaded.clear()
            release_freed_memory()

    def _check_types(self, outputs: Values) -> None:
        """Raise RuntimeError if a partition returns another type than the graph states, as the plugin would."""
        for name, array in outputs.items():
            if name not in self._types:
                continue
            found = type_of(array)
            if not types_agree(found, self._types[name]):
                declared = describe_type(self._types[name])
                raise RuntimeError(f"a partition makes {name!r} {describe_type(found)} instead of {declared}")

    def _constant_outputs(self) -> Values:
        cutter = self._cutter
        return self._arrays([cutter.weights[name] for name in cutter.graph_outputs & cutter.weights.keys()])

    def _arrays(self, weights: Sequence[onnx.TensorProto]) -> Values:
        # onnx's own loader refuses a file with several hard links, as a stored one has.
        for tensor in filter(tensors.is_external, weights):
            tensors.hold_inline(tensor, tensors.external_payload(tensor, self._folder.joinpath).read())
        return {tensor.name: numpy_helper.to_array(tensor) for tensor in weights}

    def _load(self, run: list[int]) -> Runner:
        model = self._cutter.submodel(run, self._types)
        if not is_context(self._cutter.nodes[run[0]]):
            return functools.partial(run_session, cpu_session(model.SerializeToString(), self._folder))
        model.metadata_props.extend(self._cutter.model.metadata_props)  # the runtime checks the compatibility string
        return self._load_compiled(model)


class _Part:
    """Some nodes of an artifact, opened as an artifact of their own. It is a `Runner`."""

    def __init__(self, opener: _Opener, artifact_folder: Path, model: onnx.ModelProto) -> None:
        self._kept = tempfile.TemporaryDirectory(dir=artifact_folder.parent, prefix="part-")
        path = Path(self._kept.name, ARTIFACT_MODEL)
        blobs = {attributes.text(node, BLOB) for node in context_nodes(model)}
        weights = {tensors.location_of(tensor) for tensor in all_tensors(model) if tensors.is_external(tensor)}
        for name in filter(None, blobs | weights):
            path.with_name(name).hardlink_to(artifact_folder / name)
        path.write_bytes(model.SerializeToString())
        self._run, self.load_seconds = open_timed(lambda: opener(path))

    def __call__(self, feed: Mapping[str, Any]) -> Values:
        return self._run(feed)
