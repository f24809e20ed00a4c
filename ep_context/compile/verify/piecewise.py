"""Run an OpenVINO artifact without the plugin, one partition in memory at a time."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx
from onnx import numpy_helper

from ep_context import attributes, tensors
from ep_context.compile.backends.openvino.container import read_container
from ep_context.compile.backends.openvino.runtime import OpenVino
from ep_context.compile.cutting import Cutter
from ep_context.compile.messages import Recipe
from ep_context.compile.runtime import cpu_session, run_session
from ep_context.forms import BLOB
from ep_context.signature import value_types
from ep_context.walk import is_context

Values = dict[str, Any]
Piece = Callable[[Mapping[str, Any]], Values]


class Piecewise:
    """`openvino` runs the EPContext nodes from the artifact's container, and the CPU provider the rest."""

    def __init__(self, model: Path, recipe: Recipe) -> None:
        self.load_seconds = 0.0
        self._folder = model.parent
        self._cutter = Cutter(onnx.load(model, load_external_data=False))
        self._cutter.find_constants(excluding=range(len(self._cutter.nodes)))
        self._types = value_types(self._cutter.model.graph)
        self._openvino = OpenVino(recipe, model.parent)

    def pieces(self) -> Iterator[tuple[Callable[[], Piece], list[int]]]:
        """A function that loads each piece, and the piece's nodes."""
        nodes = self._cutter.nodes
        for compiled, group in itertools.groupby(range(len(nodes)), lambda index: is_context(nodes[index])):
            for run in [[index] for index in group] if compiled else [list(group)]:
                yield functools.partial(self._load, run), run

    def advance(self, piece: Piece, run: list[int], values: Values) -> None:
        """Run one piece on `values`, and drop those that no later piece needs."""
        cutter = self._cutter
        inputs = cutter.boundary(run)[0]
        values.update(piece({name: values[name] for name in inputs}))
        for name in inputs:
            if name not in cutter.graph_outputs and cutter.readers[name][-1] <= run[-1]:
                del values[name]

    def constant_outputs(self) -> Values:
        weights = [self._cutter.weights[name] for name in self._cutter.graph_outputs & self._cutter.weights.keys()]
        # onnx's own loader refuses a file with several hard links, as a stored one has.
        for tensor in filter(tensors.is_external, weights):
            tensors.hold_inline(tensor, tensors.external_payload(tensor, self._folder.joinpath).read())
        return {tensor.name: numpy_helper.to_array(tensor) for tensor in weights}

    def _load(self, run: list[int]) -> Piece:
        started = time.perf_counter()
        node = self._cutter.nodes[run[0]]
        if is_context(node):
            blobs = read_container(self._folder / attributes.text(node, BLOB))
            piece = self._openvino.load(blobs[attributes.text(node, "partition_name")], list(node.output))
        else:
            model = self._cutter.submodel(run, self._types)
            piece = functools.partial(run_session, cpu_session(model.SerializeToString(), self._folder))
        self.load_seconds += time.perf_counter() - started
        return piece
