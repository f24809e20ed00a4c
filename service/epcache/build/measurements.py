"""What is measured once a result is proven: its latency, and what quantising cost. Both count as part of the proof."""

import dataclasses
import os
from collections.abc import Iterable

from typing_extensions import override

from ep_context.compile.messages import (
    CheckRequest,
    CpuTiming,
    LatencyRequest,
    Proved,
    QuantisingCost,
    ReferenceRequest,
)
from epcache.build.prepared_model import PreparedModel
from epcache.domain import latency, references
from epcache.steps.child import Steps
from epcache.steps.heap import MemoryTimeline
from epcache.steps.progress import Progress
from epcache_base.problems import Problem
from epcache_client.protocol.builds import Latency, Phase
from epcache_client.protocol.manifest import Manifest

FAILURES_OF_A_STEP = ("compiler_crashed", "interrupted", "out_of_memory", "timeout")


class Measurements:
    def __init__(self, model: PreparedModel, steps: Steps) -> None:
        self._model = model
        self._steps = steps
        self._runner = steps.relay.crew.runner if steps.relay else None

    def timing_seconds(self, nodes_on_cpu: int) -> float | None:
        """Return for how long the proof may time the artifact; None if it is not to."""
        is_timed = self._model.plan.build.verify == "outputs" and not self._obstacle(nodes_on_cpu)
        return latency.seconds_allowed(self._steps.phases) if is_timed else None

    def add_latency(self, manifest: Manifest, proved: Proved | None, round_number: int) -> Phase | None:
        """Put the latency into the report, or why there is none. Returns the step that it took, if any."""
        report, timing = manifest.report, proved["timing"] if proved else None
        if self._model.plan.build.verify != "outputs":
            return None
        if self._runner and isinstance(timing, dict):
            timing = "it ran on an agent, and the proof has that device's times"
        if not isinstance(timing, dict):
            reason = self._obstacle(report.nodes_on_cpu) or timing or "the result was run on no inputs"
            report.no_latency = None if report.latency else reason
            return None
        phases, steps = self._steps.phases, within_phase(self._steps)
        steps.heap_limit = min(steps.heap_limit, latency.heap_allowed(phases))
        request: LatencyRequest = {
            "folder": str(self._model.folder),
            "round": round_number,
            "opening_seconds": latency.opening_seconds_allowed(phases),
            "seconds": latency.seconds_allowed(phases),
        }
        try:
            on_cpu: CpuTiming | str = steps.run("latency", request, journal=self._model.folder)
        except Problem as problem:
            if problem.code not in FAILURES_OF_A_STEP:
                raise
            on_cpu = f"timing the CPU provider ended with {problem.code}"  # the result is no worse for that
        if not isinstance(on_cpu, str):
            report.latency = Latency.model_validate(
                {
                    **timing,
                    "artifact_seconds": timing["seconds"],
                    "cpu_provider_seconds": on_cpu["seconds"],
                    "runs": min(timing["runs"], on_cpu["runs"]),
                    "by": self._model.plan.target["prover"],
                    "cpu_prepacked": on_cpu["prepacked"],
                }
            )
        report.no_latency = None if report.latency else str(on_cpu)
        return steps.phases[-1]

    def add_reference(self, manifest: Manifest, proved: Proved | None, check: CheckRequest) -> Phase | None:
        """Put the comparison with the build's reference into the manifest. Returns the step that it took, if any."""
        build = self._model.plan.build
        if not build.reference:
            return None
        request: ReferenceRequest = {
            **check,
            "samples": [build.samples] if build.samples else [],
            "generate": not build.samples,
            "finished": proved["finished"] if proved else [],
        }
        steps = within_phase(self._steps)
        cost: QuantisingCost = steps.run("reference", request, journal=self._model.folder)
        references.record(manifest, build, cost)
        return steps.phases[-1]

    def _obstacle(self, nodes_on_cpu: int) -> str | None:
        if self._runner:
            is_real = self._runner.run and self._runner.prover == "provider"
            return None if is_real else "it ran in an agent's emulator, whose time says nothing of the device"
        emulated = bool(self._steps.settings.emulator)
        return latency.obstacle(self._model.plan, nodes_on_cpu, emulated=emulated, variables=os.environ)


def within_phase(steps: Steps) -> Steps:
    """Return a runner of steps that count as part of the job's present phase."""
    return dataclasses.replace(steps, progress=_WithinPhase(steps.progress), phases=[])


def add_to_proof(phases: list[Phase], measuring: Iterable[Phase]) -> None:
    """Count the time and the memory of the measuring steps as the end of the proof among `phases`."""
    for step in measuring:
        if phases[-1].name == "prove":
            _extend(phases[-1], step)
        else:
            phases.append(step.model_copy(update={"name": "prove"}))


def _extend(phase: Phase, more: Phase) -> None:
    timeline = MemoryTimeline()
    for start, part in ((0.0, phase), (phase.seconds, more)):
        for position, mib in enumerate(part.heap_mib):
            timeline.add(start + part.seconds * (position + 0.5) / len(part.heap_mib), mib << 20)
    phase.heap_mib, phase.seconds = timeline.mib(), round(phase.seconds + more.seconds, 3)
    phase.peak_heap_bytes = max(phase.peak_heap_bytes, more.peak_heap_bytes)


class _WithinPhase(Progress):
    """Logs to the job, which stays in the phase that it is in."""

    def __init__(self, job: Progress) -> None:
        super().__init__(job.log)
        self._job = job

    @override
    def write(self, text: str) -> None:
        super().write(text)
        self._job.write(text)

    @override
    def check(self) -> None:
        self._job.check()
