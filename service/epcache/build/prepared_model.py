"""One model's folder in a job: lay it out, and prepare it."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ep_context.compile.messages import REFERENCE_FOLDER, ArtifactFile, Identified, ModelPlan, PrepareRequest, Repair
from epcache.build.shared_preparations import SharedPreparations
from epcache.domain.keys import source_digest
from epcache.domain.preparations import preparation_of
from epcache.domain.targets import Plan, calibration_digest
from epcache.steps.child import Steps
from epcache.store.blobs import disk_space
from epcache.store.namespace.cache import missing_uploads
from epcache.store.namespace.stored_files import StoredFiles
from epcache_base.files import sha256_of
from epcache_base.paths import file_within
from epcache_client.protocol.manifest import Origin
from epcache_client.protocol.reports import Phase


@dataclass
class PreparedModel:
    plan: Plan
    folder: Path
    prepared: Identified
    phases: list[Phase]

    @classmethod
    def prepare(
        cls, plan: Plan, folder: Path, steps: Steps, contents: StoredFiles, shared: SharedPreparations
    ) -> "PreparedModel":
        """Fetch the source into `folder` and prepare it. Files are named by digest, never by what a user chose."""
        build = plan.build
        places = {folder: {build.model, *build.files.values(), *build.samples.values()}}
        if build.reference:
            places[folder / REFERENCE_FOLDER] = {build.reference.model, *build.reference.files.values()}
        if not contents.are_linked:
            size = sum(contents.size(digest) or 0 for digests in places.values() for digest in digests)
            disk_space.reserve(steps.folder, size, steps.progress.check)
        missing = set()
        for place, digests in places.items():
            place.mkdir()
            missing |= {digest for digest in digests if not contents.fetch(digest, place / digest)}
        if missing:
            raise missing_uploads(sorted(missing))
        request: PrepareRequest = {
            **preparation_of(build),
            "folder": str(folder),
            "static_shapes": plan.target["static_shapes"],
            "max_graph_bytes": steps.settings.max_graph_size,
            "max_tensor_bytes": steps.settings.max_tensor_size,
        }
        return cls(plan, folder, shared.prepare(build, request, steps), steps.phases[-1:])

    @property
    def files_read(self) -> dict[str, str]:
        return {path: self.plan.build.files[path] for path in self.prepared["files_read"]}

    @property
    def origin(self) -> Origin:
        build = self.plan.build
        source = source_digest(build.model, self.files_read)
        calibration = calibration_digest(build.calibration) if build.quantize else None
        return Origin(
            spec=self.plan.spec, source_digest=source, calibration_digest=calibration, **self.prepared["identity"]
        )

    def plan_with(self, key: str, repairs: list[Repair]) -> ModelPlan:
        """Return the model as a step's request names it."""
        return {"folder": str(self.folder), "key": key, "cpu": self.prepared["cpu"], "repairs": repairs}

    def made_files(self, names: Iterable[str]) -> list[ArtifactFile]:
        """Describe files that a step says it has written into the folder. Raises `unsafe_path` for any elsewhere."""
        paths = {name: file_within(self.folder, self.folder, name) for name in names}
        return [{"name": name, "size": path.stat().st_size, "sha256": sha256_of(path)} for name, path in paths.items()]

    def fetch(self, digests: Iterable[str], contents: StoredFiles) -> bool:
        """Put more held files into the folder. Returns whether all are there."""
        return all((self.folder / each).exists() or contents.fetch(each, self.folder / each) for each in digests)
