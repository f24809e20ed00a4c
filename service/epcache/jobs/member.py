"""One model's folder in a job: lay it out, prepare it, and prove its artifact."""

from dataclasses import dataclass
from pathlib import Path

from ep_context.compile.messages import Prepared, PrepareRequest, Proved, ProveRequest
from epcache import proofs
from epcache.cache import missing_uploads
from epcache.jobs.child import Steps
from epcache.store.contents import Contents
from epcache.targets import Plan
from epcache_client.wire import Phase, Proof


@dataclass
class Member:
    plan: Plan
    folder: Path
    prepared: Prepared
    phases: list[Phase]

    @classmethod
    def prepare(cls, plan: Plan, folder: Path, steps: Steps, contents: Contents) -> "Member":
        """Files are named by digest, so no name that a user chose reaches the disk or a compiler."""
        build = plan.build
        folder.mkdir()
        if missing := sorted(digest for digest in build.digests() if not contents.fetch(digest, folder / digest)):
            raise missing_uploads(missing)
        request: PrepareRequest = {
            "folder": str(folder),
            "model": build.model,
            "files": build.files,
            "samples": build.samples,
            "dims": build.dims,
            "shapes": build.shapes,
            "static_shapes": plan.recipe["target"]["static_shapes"],
            "max_graph_bytes": steps.settings.max_graph_size,
        }
        return cls(plan, folder, steps.run("prepare", request), steps.phases[-1:])

    @property
    def files_read(self) -> dict[str, str]:
        return {path: self.plan.build.files[path] for path in self.prepared["files_read"]}

    @property
    def source_bytes(self) -> int:
        return sum((self.folder / each).stat().st_size for each in {self.plan.build.model, *self.files_read.values()})

    def prove(self, steps: Steps, *, shared: bool) -> tuple[Proof, float | None]:
        """Prove what lies in the artifact folder. Also returns how long it took to load."""
        if unproven := proofs.unprovable(self.plan, shared=shared):
            return unproven, None
        build, target = self.plan.build, self.plan.recipe["target"]
        # The plugin loads every partition at once, which a budget has no room for.
        prover = target["prover"] if target["prover"] and not build.memory_budget else "openvino"
        request: ProveRequest = {
            "folder": str(self.folder),
            "recipe": self.plan.recipe,
            "prover": prover,
            "compare": build.verify == "outputs",
            "samples": build.samples,
        }
        proved: Proved = steps.run("prove", request, target["environment"])
        return proofs.judge(proved, self.plan, self.prepared["arithmetic"], prover), proved["load_seconds"]
