"""The build loop with no process and no store: its steps answer from a script, and its findings stay in memory."""

import dataclasses
from datetime import UTC, datetime
from pathlib import Path

from ep_context.compile.messages import failure_of
from epcache.build.checks import Checks
from epcache.build.interfaces import Known
from epcache.build.loop import Loop
from epcache.config.settings import Settings
from epcache.domain.agents import NO_CREW
from epcache.domain.budget import budget_of
from epcache.domain.partitioning import MemoryLimit
from epcache_base.problems import Problem
from epcache_client.protocol.manifest import Origin
from epcache_client.protocol.reports import Phase

from .catalogs import MODEL, plan

MIB = 1 << 20
SAMPLES = {"in.npz": "5" * 64}
_SETTINGS = Settings()
_CHECKS = ("screen", "compile", "prove", "search", "scale")


def repair(node):
    return {"node": node, "output": node, "operator": "Mul", "error": "its output is wrong", "action": "kept_on_cpu"}


def found(*nodes):
    """An answer of the screening or the search."""
    return {"repairs": list(map(repair, nodes)), "reason": None}


def gave_up(blames):
    return {"repairs": [], "reason": "it found none", "blames": blames}


def wrong(error=0.9, samples=None, **more):
    """An answer of the proof."""
    shown = {"case": "a case", "samples": samples, "output": "y", "error": error}
    return {"failure": failure_of("output_mismatch", "output 'y' differs") | shown | more}


def off_by(error):
    """An answer of a proof that passed, where the default tolerance is 0.001."""
    return {"differences": {"y": {"error": error, "tolerance": 1e-3, "expected": None, "description": ""}}}


@dataclasses.dataclass
class Model:
    plan: object
    folder: Path
    prepared: dict
    phases = ()

    @property
    def origin(self):
        digests = dict.fromkeys(("source_digest", "graph_digest", "weights_digest", "metadata_digest"), MODEL)
        return Origin(spec=self.plan.spec, **digests)

    def plan_with(self, key, repairs):
        return {"folder": str(self.folder), "key": key, "cpu": [], "repairs": repairs}


@dataclasses.dataclass
class Runner:
    """`script` has each step's next answers. An exception is raised, and a dictionary changes the usual answer."""

    script: dict
    limit: int
    weights: int
    settings = _SETTINGS
    crew: object = NO_CREW
    phases: list = dataclasses.field(default_factory=list)
    requests: list = dataclasses.field(default_factory=list)
    lines: list = dataclasses.field(default_factory=list)

    def run(self, step, request, journal=None):
        self.requests.append((step, request))
        self.phases.append(Phase(name=step, seconds=1, peak_heap_bytes=1))
        answer = self.script[step].pop(0) if self.script.get(step) else {}
        if isinstance(answer, Exception):
            raise answer
        if step == "compile":
            return [self._built(request["cuts"]["partition_bytes"]) | answer for _ in request["models"]]
        usual = {"screen": found() | {"kinds": 1, "left_out": [], "sound_kinds": []}, "prove": _proved(request)}
        return usual[step] | answer if step in usual and isinstance(answer, dict) else answer

    def within_phase(self, heap_limit=None):
        return dataclasses.replace(self, phases=[])

    def limit_for(self, role):
        return MemoryLimit(self.limit, "worker_memory")

    def log(self, line):
        self.lines.append(line)

    def _built(self, partition_bytes):
        partitions = -(-self.weights // (partition_bytes or self.weights))
        return {
            "flow": {"inputs": [], "parts": [], "parts_left_out": 0, "outputs": []},
            "files": [{"name": "model.onnx", "size": self.weights, "sha256": f"{len(self.requests):064}"}],
            **dict.fromkeys(("embedded", "embed_refusal", "compatibility")),
            "provider_options": {},
            "partitions": partitions,
            "is_cut_by_size": partitions > 1,
            "cpu_operators": [],
            "compile_seconds": 1.0,
        }


def _proved(request):
    compared = off_by(0.0) if request.get("generate") or request.get("samples") else {"differences": {}}
    nothing = dict.fromkeys(("failure", "reason", "timing")) | {name: [] for name in ("notes", "cases", "left_out")}
    return {"round": request.get("round"), "load_seconds": 1.0, "finished": [], **nothing, **compared}


class Findings:
    def __init__(self):
        self.disproofs, self.repairs, self.samples, self.faults = [], [], [], []
        self.awaits_device = self.has_copies = self.pinned = False
        self.trusted = None

    def read(self):
        is_doubted = bool(self.disproofs or self.samples)
        return Known([*self.disproofs], self.repairs, [*self.samples], is_doubted, self.awaits_device)

    def stamp(self):
        return datetime.now(UTC), None

    def has_sound_copies(self):
        return self.has_copies

    def is_pinned(self):
        return self.pinned

    def disprove(self, disproof, samples, repairs):
        self.disproofs.append(disproof)
        self.keep_samples(samples)

    def note_faults(self, details, token):
        self.faults += details

    def keep_samples(self, samples):
        if samples and samples not in self.samples:
            self.samples.append(samples)

    def save_repairs(self, repairs, answered):
        self.repairs, self.samples = repairs, [each for each in self.samples if each not in answered]

    def stop_awaiting_device(self):
        self.awaits_device = False

    def sound_kinds(self, route, judges, *, trusted):
        self.trusted = trusted
        return Path("kinds")

    def add_sound_kinds(self, route, judges, kinds):
        pass


class Key:
    """One key on one worker, through several requests. Sizes are in MiB."""

    def __init__(self, folder, limit=9000, weights=1, target=None, models=1):
        self.findings, self.stored, self.steps = Findings(), None, None
        self._folder, self._limit, self._weights = folder, limit * MIB, weights * MIB
        self._target, self._models = target or {}, models

    def ask(self, script=None, **options):
        """Returns the manifest, or the refusal. Every answer of the script must be used."""
        planned = plan(**options)
        planned = dataclasses.replace(planned, recipe=planned.recipe | {"target": planned.target | self._target})
        sizes = {"sizes": {"constant_bytes": self._weights}, "largest_weight": {"name": "w", "size": 16 * MIB}}
        model = Model(planned, self._folder, {**sizes, "changes": {}, "arithmetic": "f32"})
        self.steps = Runner({step: [*each] for step, each in (script or {}).items()}, self._limit, self._weights)
        group = [Checks(model, f"{n:064}", self.steps, self.findings, self.stored) for n in range(self._models)]
        loop = Loop(self.steps, budget_of(planned.target, planned.build))
        try:
            if not (self.stored and not options.get("force") and loop.prove_cached(group[0], self.stored, list)):
                group[0].require_device_if_awaited()
                self.stored, self.findings.has_copies = loop.compile(group)[0], True
            group[0].settle()
            outcome = self.stored
        except Problem as problem:
            outcome = problem
        assert not any(self.steps.script.values()), self.trace
        return outcome

    @property
    def trace(self):
        """The last request's steps, with a compile's route and cut, and how a proof loads."""
        return ", ".join(_described(step, request) for step, request in self.steps.requests if step in _CHECKS)


def _described(step, request):
    if step == "compile":
        size = request["cuts"]["partition_bytes"]
        return request["route"] + (f" {size // MIB}" if size else "")
    return "prove parts" if step == "prove" and request["one_at_a_time"] else step


def outcome_of(answer):
    """A refusal's code, or the nodes that were repaired."""
    return answer.code if isinstance(answer, Problem) else [each.node for each in answer.report.repairs]
