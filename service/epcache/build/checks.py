"""Look for faults in one model's artifact, and keep what is found: repairs for the compile, disproofs for good."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

from pydantic import TypeAdapter

from ep_context.compile.backends import traits_of
from ep_context.compile.messages import (
    KNOWN_FAULTS,
    CheckRequest,
    Cuts,
    Failure,
    Misfit,
    Proved,
    Repair,
    Route,
    Screened,
    Searched,
)
from epcache.build.interfaces import Findings, Model, Runner, Samples
from epcache.build.measurements import Measurements
from epcache.domain import proofs
from epcache.domain.agents import NO_CREW, device_run
from epcache.domain.partitioning import PartitionTooLarge
from epcache_base.digests import digest_of
from epcache_base.problems import Problem
from epcache_client.protocol import reports
from epcache_client.protocol.manifest import Disproof, Manifest

_SOURCE_SHARE = 5
"""The source may take this part of `proof_timeout` on one set of inputs."""
_LEAST_PROVER_BYTES = 40 << 20
"""What a process takes before it has loaded any of a result."""
_MAX_FAULT_BYTES = 1 << 16
_PROVEN_HELD_OUT = 2
"""Calibration holds out no fewer. The verdict runs the others."""
_STATE_RANGES = "If real inputs are like that, state their ranges (range), which makes an artifact of its own."


class Layout(NamedTuple):
    """What an artifact consists of."""

    partitions: int
    nodes_on_cpu: int
    size: int


class Checks:
    def __init__(self, model: Model, key: str, steps: Runner, findings: Findings, stored: Manifest | None) -> None:
        """Load what is known against `key`. `stored` is the artifact that the key has now."""
        self.model = model
        self.key = key
        self.phases: list[reports.Phase] = []
        self._steps = steps
        self._findings = findings
        self._stored = stored
        self._measurements = Measurements(model, steps)
        self._rounds = 0
        self._one_at_a_time = False
        self._screened: Screened | None = None
        self._runner = steps.crew.runner
        self._prover = self._runner.prover if self._runner else proofs.prover_for(model.plan)

        known, build = findings.read(), model.plan.build
        self.disproofs = known.disproofs
        self._saved_repairs = [_as_message(repair) for repair in known.repairs]
        # A worker may have died between publishing an artifact and settling its repairs.
        published = [_as_message(repair) for repair in stored.report.repairs] if stored else []
        if stored and any(each.at > stored.created_at for each in stored.reinstatements):
            # Its repairs may answer a disproof that was undone, so they end with these files.
            self._saved_repairs, published = (self._saved_repairs if build.force else published), []
        self._repairs = {repair["output"]: repair for repair in (*self._saved_repairs, *published)}
        self._suspect_samples = known.samples
        self._own_samples = build.samples if build.verify == "outputs" else {}
        self._passed_samples: list[Samples] = []
        # Where something was wrong before, no request can have less proven than what showed it.
        self._is_doubted = known.is_doubted
        self._awaits_device = known.awaits_device
        self._last_request: CheckRequest | None = None
        self._misfit: Misfit | None = None
        """Set once something has failed on samples that are out of scale."""
        self._unconfirmed: list[Callable[[], None]] = []
        """From then on, the writes of what is found. They count only if a repair comes of them."""

    @property
    def repairs(self) -> list[Repair]:
        return list(self._repairs.values())

    @property
    def _is_on_device(self) -> bool:
        return bool(self._runner and self._runner.run)

    def require_device_if_awaited(self) -> None:
        """Raise `unproven` if a device showed a fault under this key, and a build without one would not see it."""
        if self._awaits_device and not self._is_on_device:
            shown = next((each.detail for each in reversed(self.disproofs) if each.agent), "")
            way_out = "Only a device can tell whether it is repaired, so ask for a proof on one (require_device)."
            raise Problem("unproven", f"A device showed this result to be wrong. {shown} {way_out}")

    def screen(self, route: Route, cuts: Cuts) -> list[Repair]:
        """Try each kind of node alone, if outputs are to be compared. Returns the repairs that this adds.

        They disprove the builds that the key has had, since those lack them.
        """
        plan = self.model.plan
        if not (self._prover and (plan.build.verify == "outputs" or self._is_doubted)):
            return []
        # The library that compiles also judges, so that the verdicts are the same with the plugin and without.
        own_prover = traits_of(plan.target).route_provers.get(route)
        judges = NO_CREW if own_prover else self._steps.crew
        judge = {"prover": own_prover, "host": judges.host} if own_prover else {}
        # A forced or doubted build trusts nothing that is remembered.
        known = self._findings.sound_kinds(route, judges, trusted=not (plan.build.force or self._is_doubted))
        screened: Screened = self._run("screen", route, cuts, {"sound_kinds": str(known), **judge})
        self._findings.add_sound_kinds(route, judges, screened["sound_kinds"])
        self._screened = screened
        if found := screened["repairs"]:
            self._gauge_samples()  # their values are among those that the nodes were tried on
            if self._findings.has_sound_copies():
                files = [file.sha256 for file in self._stored.files] if self._stored else []
                self.disprove(proofs.fault_of(reports.Repair(**found[0])), None, files)
            self._note_faults(found)
        self._repairs |= {repair["output"]: repair for repair in found}
        return found

    def prove(self, route: Route, cuts: Cuts, layout: Layout) -> Proved:
        """Prove what lies in the artifact folder, if need be one partition at a time. Raises `PartitionTooLarge`."""
        build = self.model.plan.build
        more = {
            "keep_outputs": bool(build.reference or build.quantize),
            "timing_seconds": self._measurements.timing_seconds(layout.nodes_on_cpu),
        }
        for one_at_a_time in self._ways_to_load(cuts, layout):
            self._one_at_a_time = one_at_a_time
            proved: Proved | str = self._run("prove", route, cuts, more)
            if not isinstance(proved, str):
                return proved
            shortage = proved
            if not one_at_a_time:
                self._steps.log("The whole result does not fit into memory.")
        raise PartitionTooLarge(shortage, "prove")

    def _ways_to_load(self, cuts: Cuts, layout: Layout) -> list[bool]:
        """Return, for each try at a proof, whether it holds only one partition at a time."""
        build = self.model.plan.build
        # A device is asked whether an application can use the result there.
        if build.require_device or self._awaits_device or (layout.partitions == 1 and not layout.nodes_on_cpu):
            return [False]
        room = self._steps.limit_for(self._runner).size - _LEAST_PROVER_BYTES
        is_too_large = cuts["partition_bytes"] and layout.size > room
        return [True] if is_too_large or (build.memory_budget and not self._is_on_device) else [False, True]

    def measure(self, manifest: Manifest, cuts: Cuts, proved: Proved | None) -> list[reports.Phase]:
        """Add the latency and what quantising cost to `manifest`, and return the steps that this took.

        `proved` is the proof that it passed; None if nothing here can load it.
        """
        latency = self._measurements.add_latency(manifest, proved, self._rounds)
        reference = self._measurements.add_reference(manifest, proved, self._next_request(manifest.route, cuts))
        verdict = self._measurements.add_quantisation(manifest, proved, self._next_request(manifest.route, cuts))
        return [phase for phase in (latency, reference, verdict) if phase]

    def add_self_test(self, manifest: Manifest, cuts: Cuts, proved: Proved | None) -> reports.Phase:
        """Name a self-test in the manifest of a new artifact, and return the step that this took."""
        return self._measurements.add_self_test(manifest, proved, self._next_request(manifest.route, cuts))

    def converse(self, step_graph: "Checks", manifests: Sequence[Manifest], cuts: Cuts) -> None:
        """Prove this prompt graph and its step graph as one pipeline, and add that to both their manifests.

        Raises if the pipeline's scores are not the source's.
        """
        requests = [each._next_request(manifests[0].route, cuts) for each in (self, step_graph)]
        self._measurements.add_conversation(manifests, *requests)

    def search(self, route: Route, cuts: Cuts, failure: Failure, compile_seconds: float, deadline: float) -> Searched:
        """Find the node that `failure` comes from, and add its repair."""
        more = {"failure": failure, "compile_seconds": compile_seconds, "deadline": deadline}
        searched: Searched = failure.get("explained") or self._run("search", route, cuts, more)
        if failure["code"] == "compiler_crashed":  # any other failure is a disproof, which says enough
            self._note_faults(searched["repairs"])
        self._repairs |= {repair["output"]: repair for repair in searched["repairs"]}
        return searched

    def accept(self, proved: Proved) -> list[reports.Proof]:
        """Return the records of a proof that passed, the request's own last."""
        plan, source = self.model.plan, self.model.prepared["arithmetic"]
        proof = proofs.record(proved, self._screened, plan, source, self._prover)
        proof.held_out = bool(plan.build.quantize and self._generates)
        if self._runner:
            proof.agent = self._runner.agent.identity
            proof.device = None if self._one_at_a_time else device_run(self._runner, proved)
        if proofs.is_sound(proof, plan, source):
            self._passed_samples = self._sample_sets
        elif not self._own_misfit:
            self._findings.keep_samples(self._own_samples)
        if self._generates and (proof.samples or proof.asked == "load"):
            return [proof.model_copy(update={"samples": None, "asked": "outputs"}), proof]
        return [proof]

    def disprove(self, description: str, samples: int | None, files: Iterable[str]) -> None:
        """Record that these files are wrong. So is every published build that has no other repairs.

        Raises `invalid_samples` instead if samples that are out of scale must not replace such a build.
        """
        if samples == 0:
            self._gauge_samples()
        inputs, repairs = {} if samples is None else self._sample_sets[samples], self._repairs_on_wire
        at, by = self._findings.stamp()
        disproof = Disproof(
            at=at,
            detail=as_sentence(description),
            samples=digest_of(inputs) if inputs else None,
            files=list(files),
            agent=self._runner.agent.identity if self._runner and self._is_on_device else None,
            by=by,
        )
        self._steps.log(f"{'Wrong' if self._misfit else 'Disproved'}: {disproof.detail}")
        self._keep(lambda: self._findings.disprove(disproof, inputs, repairs))
        self.disproofs = [*self.disproofs, disproof] if self._misfit else self._findings.read().disproofs
        self._is_doubted = True
        self._awaits_device |= self._is_on_device

    def confirm(self) -> None:
        """Record what samples that are out of scale have shown, now that its repair is ready to be published."""
        for write in self._unconfirmed:
            write()

    def explain(self, refusal: Problem) -> None:
        """Add to the refusal of a build that its samples are out of scale, if something failed on such."""
        if self._misfit and refusal.is_rejection and refusal.code != "invalid_samples":
            cause = as_sentence(self._misfit["description"])
            refusal.detail = f"{refusal.detail} {cause} So this fails only this request."

    def keep_known_faults(self) -> None:
        """Record the vendor's rules that have kept nodes on the CPU, if the compile step got so far."""
        file, found = self.model.folder / KNOWN_FAULTS, list[str]()
        with contextlib.suppress(OSError, ValueError):  # a step has written it, so it may be anything
            if file.is_file() and not file.is_symlink() and file.stat().st_size <= _MAX_FAULT_BYTES:
                found = TypeAdapter(list[str]).validate_json(file.read_bytes())
        if found:
            self._findings.note_faults(found, None)

    def _note_faults(self, repairs: list[Repair]) -> None:
        token = self._runner.agent.identity.token if self._runner else None
        if found := [proofs.fault_of(reports.Repair(**each)) for each in repairs]:
            self._keep(lambda: self._findings.note_faults(found, token))

    def _keep(self, write: Callable[[], None]) -> None:
        if self._misfit:
            self._unconfirmed.append(write)
        else:
            write()

    def _gauge_samples(self) -> None:
        """After a failure that the request's own samples may have caused, find out whether they are out of scale.

        Any artifact fails on such samples, so they must not cost others theirs. Raises `invalid_samples` if they would
        replace a release, or if the target cannot even hold them and the key has a build.
        """
        if self._misfit or not (misfit := self._own_misfit):
            return
        self._misfit, cause = misfit, as_sentence(misfit["description"])
        if not misfit["is_representable"] and self._findings.has_sound_copies():
            raise Problem("invalid_samples", f"{cause} The cached result stays as it is. {_STATE_RANGES}")
        if self._stored and self._findings.is_pinned():
            raise Problem("invalid_samples", f"{cause} The result is pinned, and so is not repaired. {_STATE_RANGES}")

    @functools.cached_property
    def _own_misfit(self) -> Misfit | None:
        if not (self._own_samples and self._last_request):
            return None
        request = {**self._last_request, "deadline": time.monotonic() + self._steps.settings.proof_timeout / 2}
        misfit: Misfit | None = self._steps.run("scale", request, journal=self.model.folder)
        return misfit

    @property
    def _repairs_on_wire(self) -> list[reports.Repair]:
        return [reports.Repair(**repair) for repair in self.repairs]

    def settle(self) -> None:
        """Keep the repairs of an artifact that is published, so that no rebuild is without them."""
        if self.repairs != self._saved_repairs or (self._is_doubted and self._passed_samples):
            self._findings.save_repairs(self._repairs_on_wire, self._passed_samples)
        if self._awaits_device and self._is_on_device:
            self._findings.stop_awaiting_device()

    @property
    def _sample_sets(self) -> list[Samples]:
        others = [each for each in self._suspect_samples if each != self._own_samples]
        return [each for each in (self._own_samples, *others) if each]

    @property
    def _generates(self) -> bool:
        if not self._own_samples:
            return self._is_doubted or self.model.plan.build.verify == "outputs"
        # Samples replace generated inputs. But a repair takes the place of an artifact that others rely on for those.
        earlier = self._stored.proofs if self._stored and self._is_doubted else []
        return any(proof.errors and not proof.samples for proof in earlier)

    def _run(self, step: str, route: Route, cuts: Cuts, more: Mapping[str, Any]) -> Any:
        before = len(self._steps.phases)
        self._last_request = self._next_request(route, cuts)
        try:
            return self._steps.run(step, {**self._last_request, **more}, journal=self.model.folder)
        finally:
            self.phases += self._steps.phases[before:]

    def _next_request(self, route: Route, cuts: Cuts) -> CheckRequest:
        """Return the request for one more step, in a round of its own."""
        model, build, limit = self.model, self.model.plan.build, self._steps.settings.proof_timeout
        self._rounds += 1
        return {
            "recipe": model.plan.recipe,
            "route": route,
            "model": model.plan_with(self.key, self.repairs),
            "cuts": cuts,
            "prover": self._prover,
            "host": self._steps.crew.host,
            "one_at_a_time": self._one_at_a_time,
            "samples": self._sample_sets,
            "generate": self._generates,
            "prepared_cases": _PROVEN_HELD_OUT if build.quantize else int(bool(build.decoder_graph)),
            "tolerance": model.plan.build.tolerance or 0,
            "error_budget": build.error_budget if build.quantize else 0,
            "arithmetic": model.prepared["arithmetic"],
            "round": self._rounds,
            "deadline": time.monotonic() + limit / 2,  # half for the nodes alone, and half for the whole
            "source_seconds": limit / _SOURCE_SHARE,
        }


def as_sentence(description: str) -> str:
    """Return a failure's description with a capital letter and one full stop."""
    return f"{description[0].upper()}{description[1:].rstrip('.')}."


def _as_message(repair: reports.Repair) -> Repair:
    return cast(Repair, repair.model_dump(include=set(Repair.__annotations__)))
