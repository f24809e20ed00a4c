"""Run an OpenVINO artifact without the plugin, which has no device on AMD and loads all partitions at once."""

import functools
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
from onnx import numpy_helper

from ep_context import attributes, tensors
from ep_context.compile.backends.interface import Runner, Values
from ep_context.compile.backends.openvino.container import read_container
from ep_context.compile.backends.openvino.runtime import load_blob
from ep_context.compile.cutting import Cutter
from ep_context.compile.runtime import cpu_session, run_session
from ep_context.compile.shapes import type_of, types_agree
from ep_context.forms import BLOB
from ep_context.signature import describe_type, value_types
from ep_context.walk import is_context


class Piecewise:
    """`openvino` runs the EPContext nodes from the artifact's container, and the CPU provider the rest."""

    def __init__(self, model: Path, properties: Mapping[str, str], *, one_at_a_time: bool) -> None:
        self._folder = model.parent
        self._properties = properties
        self._cutter = Cutter(onnx.load(model, load_external_data=False))
        nodes = self._cutter.nodes
        self._cutter.find_constants(excluding=range(len(nodes)))
        self._types = value_types(self._cutter.model.graph)
        self._runs: list[list[int]] = []
        for compiled, group in itertools.groupby(range(len(nodes)), lambda index: is_context(nodes[index])):
            run = list(group)
            self._runs += [[index] for index in run] if compiled else [run]
        self._loaded: dict[int, Runner] = {}
        for run in self._runs:
            self._loaded[run[0]] = self._load(run)
            if one_at_a_time:
                self._loaded.clear()

    def run(self, feed: Mapping[str, Any]) -> Values:
        """Run the partitions and the CPU's nodes in turn, and return values that include every output."""
        cutter, values = self._cutter, {**feed, **self._constant_outputs()}
        for run in self._runs:
            inputs = {name: values[name] for name in cutter.boundary(run)[0]}
            outputs = (self._loaded.get(run[0]) or self._load(run))(inputs)
            if is_context(cutter.nodes[run[0]]):
                self._check_types(outputs)
            values.update(outputs)
            for name in inputs:
                if name not in cutter.graph_outputs and cutter.readers[name][-1] <= run[-1]:
                    del values[name]
        return values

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
        weights = [self._cutter.weights[name] for name in self._cutter.graph_outputs & self._cutter.weights.keys()]
        # onnx's own loader refuses a file with several hard links, as a stored one has.
        for tensor in filter(tensors.is_external, weights):
            tensors.hold_inline(tensor, tensors.external_payload(tensor, self._folder.joinpath).read())
        return {tensor.name: numpy_helper.to_array(tensor) for tensor in weights}

    def _load(self, run: list[int]) -> Runner:
        node = self._cutter.nodes[run[0]]
        if is_context(node):
            blobs = read_container(self._folder / attributes.text(node, BLOB))
            return load_blob(blobs[attributes.text(node, "partition_name")], list(node.output), self._properties)
        model = self._cutter.submodel(run, self._types)
        return functools.partial(run_session, cpu_session(model.SerializeToString(), self._folder))
