"""What a proof compares with: sets of inputs, and the source's own outputs for them on the CPU provider."""

import functools
import hashlib
import json
import pickle
import re
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from ep_context.compile.backends.interface import Runner, Values
from ep_context.compile.graph.names import described, listed
from ep_context.compile.graph.operators import is_quantised, random_values
from ep_context.compile.graph.runtime import RUNTIME_ERRORS, cpu_session, explain, run_session
from ep_context.compile.graph.shapes import FLOATS, all_types, type_of
from ep_context.compile.inputs.dimensions import Kernels
from ep_context.compile.inputs.generation import InputGenerator, RejectedInputsError, TooSmallError
from ep_context.compile.inputs.hints import Hint, hints_for
from ep_context.compile.inputs.prepared_cases import PreparedCase
from ep_context.compile.inputs.samples import Feed, read_samples
from ep_context.compile.inputs.variations import VARIATIONS
from ep_context.compile.messages import SOURCE_MODEL, CheckRequest, ProofCase
from ep_context.compile.process.journal import Journal, Unfinished
from ep_context.signature import describe_type, is_static
from ep_context.walk import all_nodes, subgraphs
from epcache_base.error_measure import difference, has_finite_values, size_of
from epcache_base.problems import ModelError

_NAMED_SOURCE = "named.onnx"
_DESCRIBED_INPUTS = 16
_PREPARED = "prepared"


class Case(NamedTuple):
    """One set of inputs. It waits in a file, so that only one is in memory, and the source runs once for all steps."""

    folder: Path
    samples: int | None
    """Which of the request's sets of samples it is from."""
    name: str
    summary: ProofCase
    compared: list[str]
    """The outputs that have values to compare."""
    exact: list[str]
    """Those that are made of integers alone, where no rounding excuses a difference."""
    seconds: float
    """How long the source took."""
    sizes: dict[str, float]
    """The RMS of each output that is a tensor of numbers."""
    variation: int | None = None
    """Which of `VARIATIONS` made it from the first generated case."""

    @property
    def is_guess(self) -> bool:
        return self.variation is not None and VARIATIONS[self.variation].is_guess

    def read(self) -> tuple[Feed, Values]:
        """Return the inputs, and the source's outputs for them."""
        stored: tuple[Feed, Values] = pickle.loads((self.folder / f"{self.name}.case").read_bytes())
        return stored

    @property
    def label(self) -> str:
        description = self.summary["description"]
        is_generated = self.samples is None and not self.name.startswith(_PREPARED)
        return f"generated inputs ({description})" if is_generated else description


class Reference:
    def __init__(self, request: CheckRequest, prepared: onnx.ModelProto, journal: Journal) -> None:
        self.left_out: list[str] = []
        self._request = request
        self._folder = Path(request["model"]["folder"])
        self._prepared = prepared
        self._journal = journal
        random = random_values(prepared.graph)
        self._random = [value.name for value in prepared.graph.output if value.name in random]
        self._obstacle: str | None = None
        self._deadline = (time.monotonic() + journal.deadline) / 2  # the rest is the artifact's
        self._session: Any = None

    def cases(self, *, generated: bool, samples: bool, varied: bool = True) -> list[Case]:
        """Return the cases that the source ran, samples first. Raises `ModelError` for samples that it rejects."""
        found = self._sample_cases() if samples else []
        found += self._generated_cases(varied=varied) if generated else []
        self._session = None
        return found

    def prepared_case(self, number: int) -> Case | None:
        """Return one of the cases that preparation has left; None if the source did not run it."""
        name, (label, feed, _) = f"{_PREPARED}-{number}", PreparedCase.read(self._folder, number)

        def work() -> list[Any] | str:
            stored = self._run_samples(name, label, feed)
            if isinstance(stored, list):  # the report must tell no value of calibration data
                stored[1] = {"description": label, "inputs": {}}
            return stored

        outcome = self._attempt(name, work, label, None)
        return outcome if isinstance(outcome, Case) else None

    def reason(self, compared: Collection[str]) -> str | None:
        """Return why some or all outputs are not among those that were `compared`."""
        skipped = [value.name for value in self._prepared.graph.output if value.name not in compared]
        if not skipped or (self._obstacle and not compared):
            return self._obstacle if skipped else None
        if set(skipped) <= set(self._random):
            return f"the model draws random numbers, so {listed(skipped)} cannot be compared"
        return f"the source gives random, no finite or no values at all for {listed(skipped)} on these inputs"

    def _sample_cases(self) -> list[Case]:
        found = []
        for number, files in enumerate(self._request["samples"]):
            for label, feed in read_samples(self._folder, files, self._prepared.graph.input).items():
                name = hashlib.sha256(json.dumps([files, label]).encode()).hexdigest()
                work = functools.partial(self._run_samples, name, label, feed)
                found.append(self._attempt(name, work, f"the sample inputs {label!r}", number))
        return [case for case in found if isinstance(case, Case)]

    def _generated_cases(self, *, varied: bool) -> list[Case]:
        if count := self._request.get("prepared_cases"):
            return list(filter(None, map(self.prepared_case, range(count))))
        if unranked := self.generator.unranked:
            self._obstacle = f"inputs cannot be generated, as the rank of {unranked[0]!r} is unknown"
            return []
        found = []
        for number in range(len(self.generator.profiles())):
            work = functools.partial(self._run_generated, number)
            outcome = self._attempt(f"generated-{number}", work, f"set {number + 1} of generated inputs", None)
            found.append(outcome)
            if isinstance(outcome, Unfinished) and outcome.cause in ("timeout", "no_time"):
                return [case for case in found if isinstance(case, Case)]
        cases = [case for case in found if isinstance(case, Case)]
        return [*cases, *self._varied_cases(cases[0])] if cases and varied else cases

    def _varied_cases(self, first: Case) -> Iterator[Case]:
        """Yield the variations that suit the model. The source may reject one, and then no user can send it."""
        for number in range(len(VARIATIONS)):
            work = functools.partial(self._run_varied, first, number)
            seconds = self._request["source_seconds"]
            outcome = self._journal.attempt(f"source varied-{number}", work, seconds=seconds, deadline=self._deadline)
            if isinstance(outcome, list):
                yield Case(self._folder, None, *outcome)._replace(variation=number)

    def _run_varied(self, first: Case, number: int) -> list[Any] | None:
        feed = self.generator.vary(VARIATIONS[number], first.read()[0])
        if feed is None or isinstance(run := self._open(), str):
            return None
        started = time.monotonic()
        try:
            outputs = run(feed)
        except RUNTIME_ERRORS:
            return None
        return self._store(f"varied-{number}", VARIATIONS[number].description, feed, outputs, self._random, started)

    def _attempt(self, name: str, work: Callable[[], Any], label: str, samples: int | None) -> Case | Unfinished | None:
        seconds = self._request["source_seconds"]
        outcome = self._journal.attempt(f"source {name}", work, seconds=seconds, deadline=self._deadline)
        if isinstance(outcome, list):
            return Case(self._folder, samples, *outcome)
        obstacle = str(outcome)
        if isinstance(outcome, Unfinished):
            # The samples and the first generated case are as small as the request allows.
            if outcome.cause == "memory" and (samples is not None or name == "generated-0"):
                raise ModelError("out_of_memory", f"The source cannot be run for comparison. {outcome.detail}")
            obstacle = {
                "timeout": f"the source did not finish within {seconds:g} s",
                "no_time": "the source did not finish within the proof's time (proof_timeout)",
                "memory": "the source ran out of memory",
                "crash": f"the source crashed on the CPU provider ({outcome.detail})",
            }[outcome.cause]
        self._obstacle = self._obstacle or obstacle
        self.left_out.append(f"{label}: {obstacle}")
        return outcome if isinstance(outcome, Unfinished) else None

    def _run_generated(self, number: int) -> list[Any] | str:
        run = self._open()
        if isinstance(run, str):
            return run
        started = time.monotonic()
        try:
            description, feed, outputs = self.generator.generate(
                number, self._run_if_large_enough, self._request["source_seconds"] / 4
            )
        except RejectedInputsError as error:
            return f"the source rejects the generated inputs: {error}"
        return self._store(f"generated-{number}", description, feed, outputs, self._random, started)

    def _run_if_large_enough(self, feed: Feed) -> Values:
        outputs = run_session(self._session, feed)
        if not self._kernels.fit(outputs):
            raise TooSmallError(outputs)
        return outputs

    def _run_samples(self, name: str, label: str, feed: Feed) -> list[Any] | str:
        run = self._open()
        if isinstance(run, str):
            return run
        started = time.monotonic()
        try:
            outputs = run(feed)
        except RUNTIME_ERRORS as error:
            raise ModelError("invalid_samples", f"The source rejects the sample inputs: {explain(error)}") from None
        # Sample inputs may switch the noise off, as a voice's noise scales of 0 do.
        again = [run(feed) for _ in range(2 if self._random else 0)]
        noisy = [name for name in self._random if any(difference(each[name], outputs[name])["error"] for each in again)]
        return self._store(name, f"the sample inputs {label!r}", feed, outputs, noisy, started)

    def _store(
        self, name: str, description: str, feed: Feed, outputs: Values, noisy: list[str], started: float
    ) -> list[Any]:
        seconds, path = time.monotonic() - started, self._folder / f"{name}.case"
        names = [value.name for value in self._prepared.graph.output if value.name not in noisy]
        kept = {name: outputs[name] for name in names if has_finite_values(outputs[name])}
        with path.open("wb") as file:
            pickle.dump((feed, kept), file, protocol=5)
        # An output that a threshold has left empty shows nothing of the nodes that would fill it.
        static = {value.name for value in self._prepared.graph.output if is_static(value.type)}
        compared = [name for name, value in kept.items() if name in static or not _is_empty(value)]
        summary = {"description": description, "inputs": _describe(feed)}
        sizes = {name: size for name in compared if (size := size_of(kept[name])) is not None}
        return [name, summary, compared, self._exact, seconds, sizes]

    def _open(self) -> Runner | str:
        """Return the source, or why it cannot be run."""
        if foreign := _beyond_numpy(self._prepared.graph):
            return f"ONNX Runtime's Python interface cannot pass {foreign}, as NumPy lacks the type"
        if self._session is None:
            (self._folder / _NAMED_SOURCE).write_bytes(self._kernels.watched().SerializeToString())
            try:
                self._session = cpu_session(self._folder / _NAMED_SOURCE)
            except RUNTIME_ERRORS as error:
                return f"the CPU provider cannot run the source: {explain(error)}"
        return functools.partial(run_session, self._session)

    @functools.cached_property
    def _source(self) -> onnx.ModelProto:
        """The source with a name for each node, since the runtime's errors tell nodes by their names alone."""
        source = onnx.load(self._folder / SOURCE_MODEL, load_external_data=False)
        for position, node in enumerate(all_nodes(source)):
            node.name = node.name or f"{node.op_type} #{position}"
        return source

    @functools.cached_property
    def generator(self) -> InputGenerator:
        return InputGenerator(self._prepared, self._source, self.hints)

    @functools.cached_property
    def hints(self) -> dict[str, Hint]:
        return hints_for(self._prepared, self._folder)

    @functools.cached_property
    def _kernels(self) -> Kernels:
        return Kernels(self._source)

    @functools.cached_property
    def _exact(self) -> list[str]:
        return _integer_outputs(self._prepared)


def _describe(feed: Feed) -> dict[str, str]:
    """Return each input's type, shape and range. A decoder's many caches share an entry."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name, value in feed.items():
        kind = describe_type(type_of(value)) if isinstance(value, np.ndarray) else type(value).__name__
        groups.setdefault((re.sub(r"\d+", "*", name), kind), []).append(name)
    entries = {}
    for (pattern, kind), names in list(groups.items())[:_DESCRIBED_INPUTS]:
        arrays = [feed[name] for name in names if isinstance(feed[name], np.ndarray) and feed[name].size]
        ends = [end.item() for array in arrays if array.dtype.kind in "biuf" for end in (array.min(), array.max())]
        low, high = (f"{end:.3g}" if isinstance(end, float) else end for end in (min(ends or [0]), max(ends or [0])))
        span = "" if not ends else f" of {low}" if low == high else f" from {low} to {high}"
        entries[pattern if names[1:] and pattern not in entries else names[0]] = kind + span
    return entries


def _is_empty(value: Any) -> bool:
    return isinstance(value, np.ndarray) and not value.size


def _integer_outputs(model: onnx.ModelProto) -> list[str]:
    """Return the outputs that depend on no float. A subgraph may have floats of its own."""
    rounded = {name for name, each in all_types(model).items() if each.tensor_type.elem_type in FLOATS}
    for node in model.graph.node:
        if node.op_type in ("Shape", "Size"):
            continue
        if is_quantised(node) or any(subgraphs(node)) or not rounded.isdisjoint(node.input):
            rounded.update(node.output)
    return [value.name for value in model.graph.output if value.name not in rounded]


def _beyond_numpy(graph: onnx.GraphProto) -> str:
    """Describe the inputs and outputs of types such as bfloat16 and int4."""
    return described(
        value
        for value in (*graph.input, *graph.output)
        if value.type.HasField("tensor_type") and value.type.tensor_type.elem_type >= onnx.TensorProto.BFLOAT16
    )
