"""What follows a proof that has passed, and counts as part of it: the latency, what quantising cost, the self-test."""

import os
from collections.abc import Collection, Sequence

from ep_context.compile.backends import vendor_for
from ep_context.compile.messages import (
    SELF_TEST_FILE,
    CheckRequest,
    Compared,
    Conversed,
    ConverseRequest,
    CpuTiming,
    LatencyRequest,
    Proved,
    QuantisingCost,
    ReferenceRequest,
    SelfTestRequest,
    VerdictRequest,
)
from ep_context.payload import Payload
from epcache.build.interfaces import Model, Runner
from epcache.domain import chat, proofs
from epcache.domain.quantisation import require_budget
from epcache.domain.steps import FAILURES_OF_A_STEP, add_to_proof
from epcache.domain.targets import Plan
from epcache_base.files import sha256_of_chunks
from epcache_base.problems import Problem
from epcache_client.protocol.builds import StoredFile
from epcache_client.protocol.manifest import Manifest
from epcache_client.protocol.reports import Conversation, Latency, Phase, Quantisation

# Of the time that the job has taken: for the runs of one side, and for the CPU provider to optimise the source.
_RUNS_SHARE, _OPENING_SHARE = 0.05, 0.15
_LEAST_SECONDS = 2.0
_CONVERSATION_SHARE = 0.15
_VERDICT_SHARE = 0.05
"""These two are of `proof_timeout`."""
_LEAST_HEAP = 192 << 20


class Measurements:
    def __init__(self, model: Model, steps: Runner) -> None:
        self._model = model
        self._steps = steps
        self._runner = steps.crew.runner

    def timing_seconds(self, nodes_on_cpu: int) -> float | None:
        """Return for how long the proof may time the artifact; None if it is not to."""
        is_timed = self._model.plan.build.verify == "outputs" and not self._obstacle(nodes_on_cpu)
        return _seconds_allowed(self._steps.phases, _RUNS_SHARE) if is_timed else None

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
        phases = self._steps.phases
        # The CPU provider may take what the job has taken before, so that its peak stays.
        steps = self._steps.within_phase(max(_LEAST_HEAP, *(phase.peak_heap_bytes for phase in phases)))
        request: LatencyRequest = {
            "folder": str(self._model.folder),
            "round": round_number,
            "opening_seconds": _seconds_allowed(phases, _OPENING_SHARE),
            "seconds": _seconds_allowed(phases, _RUNS_SHARE),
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
        steps = self._steps.within_phase()
        cost: QuantisingCost = steps.run("reference", request, journal=self._model.folder)
        proofs.record_comparison(manifest, build, cost)
        return steps.phases[-1]

    def add_quantisation(self, manifest: Manifest, proved: Proved | None, check: CheckRequest) -> Phase | None:
        """Put a quantised model's files and verdict into a new manifest. Returns the step that it took, if any.

        Raises `BudgetMissed`.
        """
        quantised, build = self._model.prepared.get("quantised"), self._model.plan.build
        if not quantised or manifest.report.quantisation:
            return None
        steps, compared = self._steps.within_phase(), Compared(inputs=0, outputs={})
        if proved:
            request: VerdictRequest = {
                **check,
                "prepared_cases": quantised["held_out_inputs"],
                "round": proved["round"],
                "seconds": steps.settings.proof_timeout * _VERDICT_SHARE,
            }
            compared = steps.run("verdict", request, journal=self._model.folder)
        judged = quantised["on_cpu"] | {
            name: each for name, each in compared["outputs"].items() if name in quantised["on_cpu"]
        }
        manifest.quantised = [StoredFile(**each) for each in quantised["files"]]
        manifest.report.quantisation = Quantisation.model_validate(
            {
                **quantised,
                **max(judged.values(), key=lambda each: each["error"]),
                "scheme": build.quantize,
                "max_error": build.error_budget,
                "compiled": compared["outputs"],
                "compiled_inputs": compared["inputs"],
                "quantised_bytes": sum(each.size for each in manifest.quantised),
            }
        )
        require_budget(manifest.report.quantisation, manifest.target)
        return steps.phases[-1] if proved else None

    def add_conversation(self, manifests: Sequence[Manifest], prompt: CheckRequest, step: CheckRequest) -> None:
        """Put a chat into the manifests of a prompt graph and its step graph, and the other stages into the first."""
        model, steps = self._model, self._steps.within_phase()
        if not (pipeline := chat.pipeline_in(model.prepared["changes"])):
            raise Problem("compile_failed", "The prepare step has described no pipeline for the prompt graph.")
        request: ConverseRequest = {
            "recipe": prompt["recipe"],
            "pipeline": pipeline,
            "prompt": prompt,
            "step": step,
            "seconds": steps.settings.proof_timeout * _CONVERSATION_SHARE,
        }
        held: Conversed = steps.run("converse", request, journal=model.folder)
        tolerance = max(chat.COMPILED_TOLERANCE, model.plan.build.tolerance or 0)
        conversation = Conversation.model_validate({**held, "tolerance": tolerance})
        chat.require_agreement(conversation)
        manifests[0].companions = [StoredFile(**each) for each in model.made_files(pipeline["files"])]
        add_to_proof(manifests[0].report.phases, steps.phases)
        for manifest in manifests:
            manifest.report.conversation = conversation

    def add_self_test(self, manifest: Manifest, proved: Proved | None, check: CheckRequest) -> Phase:
        """Name the self-test in `manifest`, if anything can be compared. Returns the step that it took."""
        model, build, steps = self._model, self._model.plan.build, self._steps.within_phase()
        has_samples = bool(build.self_test_samples and build.samples)
        request: SelfTestRequest = {
            **check,
            "samples": [build.samples] if has_samples else [],
            "generate": not has_samples,
            "prepared_cases": 0 if build.quantize else check["prepared_cases"],  # calibration data is private
            "round": proved["round"] if proved else check["round"],
            "finished": proved["finished"] if proved else [],
            "runs_artifact": bool(proved and proved["finished"]),
            "artifact_bytes": sum(file.size for file in manifest.files),
        }
        try:
            is_made = steps.run("self_test", request, journal=model.folder)
        except Problem as problem:
            # Without a self-test or a comparison, no accelerator would ever get this artifact.
            is_worth_a_retry = problem.is_transient and not manifest.report.proof.errors
            if problem.code not in FAILURES_OF_A_STEP or is_worth_a_retry:
                raise
            steps.log(f"The artifact has no self-test. {problem.detail}")
            is_made = False
        if is_made:
            path = model.folder / SELF_TEST_FILE
            size = path.stat().st_size
            manifest.self_test = StoredFile(
                name=SELF_TEST_FILE, size=size, sha256=sha256_of_chunks(Payload(path, 0, size).chunks())
            )
        return steps.phases[-1]

    def _obstacle(self, nodes_on_cpu: int) -> str | None:
        if self._runner:
            is_real = self._runner.run and self._runner.prover == "provider"
            return None if is_real else "it ran in an agent's emulator, whose time says nothing of the device"
        emulated = bool(self._steps.settings.emulator)
        return latency_obstacle(self._model.plan, nodes_on_cpu, emulated=emulated, variables=os.environ)


def latency_obstacle(plan: Plan, nodes_on_cpu: int, *, emulated: bool, variables: Collection[str]) -> str | None:
    """Return why no latency is given for `plan`. `variables` are the names in the service's environment."""
    target = plan.target
    if target["prover"] is None:
        return f"this machine has no device that runs {target['name']}"
    if emulated or target["prover"] == "emulator":
        return "it runs in an emulator here, whose time says nothing of the device"
    # These variables hold a vendor's code to a lower instruction set, and the CPU provider to none.
    if target["environment"] or any(name in variables for name in vendor_for(target["provider"]).inherited_variables):
        return f"this machine's CPU only imitates {target['name']}"
    if plan.build.memory_budget:
        return "under a memory budget, each run here loads the partitions anew"
    if target["prover"] != "provider" and nodes_on_cpu:
        return "the provider has no device here, and without it the nodes on the CPU run unoptimised"
    return None


def _seconds_allowed(phases: Sequence[Phase], share: float) -> float:
    return max(_LEAST_SECONDS, share * sum(phase.seconds for phase in phases))
