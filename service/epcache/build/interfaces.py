"""All that the build loop needs: a model, a runner of steps, and a store of findings."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ep_context.compile.messages import ArtifactFile, Identified, ModelPlan, Repair, Route
from epcache.config.settings import Settings
from epcache.domain.agents import Crew, Role
from epcache.domain.partitioning import MemoryLimit
from epcache.domain.targets import Plan
from epcache_client.protocol import reports
from epcache_client.protocol.manifest import Actor, Disproof, Origin

Samples = dict[str, str]
"""One set of sample inputs: digests by path."""


class Model(Protocol):
    """A prepared model in its folder."""

    plan: Plan
    folder: Path
    prepared: Identified
    phases: list[reports.Phase]

    @property
    def origin(self) -> Origin: ...

    def plan_with(self, key: str, repairs: list[Repair]) -> ModelPlan:
        """Return the model as a step's request names it."""

    def made_files(self, names: Iterable[str]) -> list[ArtifactFile]:
        """Describe files that a step has written into the folder."""


class Runner(Protocol):
    """Runs the steps of one task, and keeps each one's time and memory in `phases`."""

    settings: Settings
    phases: list[reports.Phase]

    @property
    def crew(self) -> Crew: ...

    def run(self, step: str, request: Mapping[str, Any], journal: Path | None = None) -> Any:
        """Return a step's result, or raise a `Problem`. With a `journal` folder, the step resumes after a crash."""

    def within_phase(self, heap_limit: int | None = None) -> "Runner":
        """Return a runner whose steps count as part of the job's present phase. It has `phases` of its own."""

    def limit_for(self, role: Role | None) -> MemoryLimit:
        """Return the limit on the heap of a role's work, or without one, of a step's."""

    def log(self, line: str) -> None:
        """Add a line to the job's log."""


class Known(NamedTuple):
    """What is known against a key."""

    disproofs: list[Disproof]
    repairs: list[reports.Repair]
    samples: list[Samples]
    """The sets that have shown a fault which no repair has answered. Their files are in the model's folder."""
    is_doubted: bool
    awaits_device: bool


class Findings(Protocol):
    """What is kept under one key, beyond the life of its artifact."""

    def read(self) -> Known:
        """Return what is known now."""

    def stamp(self) -> tuple[datetime, Actor | None]:
        """Return when and for whom something is found now."""

    def has_sound_copies(self) -> bool:
        """Return whether the key has had a build that is not withdrawn."""

    def is_pinned(self) -> bool:
        """Return whether the key's artifact is pinned."""

    def disprove(self, disproof: Disproof, samples: Samples, repairs: Sequence[reports.Repair]) -> None:
        """Record a failed proof of files that had these repairs, and withdraw the builds that have its fault."""

    def note_faults(self, details: Sequence[str], token: str | None) -> None:
        """Keep sentences on nodes that the vendor gets wrong. `token` is of whoever showed that, if not this worker."""

    def keep_samples(self, samples: Samples) -> None:
        """Keep sample inputs on which a lax tolerance let a large error pass."""

    def save_repairs(self, repairs: list[reports.Repair], answered: list[Samples]) -> None:
        """Replace the key's repairs, which were proven on the `answered` sets."""

    def stop_awaiting_device(self) -> None:
        """Let the key be built without a device again."""

    def sound_kinds(self, route: Route, judges: Crew, *, trusted: bool) -> Path:
        """Return where a step finds the kinds of node that have passed before. It finds none unless `trusted`."""

    def add_sound_kinds(self, route: Route, judges: Crew, kinds: Sequence[str]) -> None:
        """Remember more of them."""
