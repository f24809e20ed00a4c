"""An artifact's comparisons with float models. Each is for one reference and one set of inputs."""

from ep_context.compile.messages import QuantisingCost
from epcache.domain.keys import digest_of
from epcache_client.protocol.builds import Build, ReferenceComparison
from epcache_client.protocol.manifest import Manifest

_KEPT = 16


def comparison_for(manifest: Manifest, build: Build) -> ReferenceComparison | None:
    """Return the stored comparison with the build's reference on the build's inputs, if there is one."""
    if not build.reference:
        return None
    return next((each for each in manifest.references if (each.reference, each.samples) == _digests(build)), None)


def is_lacking(manifest: Manifest, build: Build) -> bool:
    """Return whether the build names a reference that the artifact has yet to be compared with."""
    return bool(build.reference) and comparison_for(manifest, build) is None


def record(manifest: Manifest, build: Build, cost: QuantisingCost) -> None:
    """Add a comparison to the manifest, in place of an earlier one of the same. Only the latest few are kept."""
    reference, samples = _digests(build)
    others = [each for each in manifest.references if (each.reference, each.samples) != (reference, samples)]
    new = ReferenceComparison.model_validate({**cost, "reference": reference, "samples": samples})
    manifest.references = [*others, new][-_KEPT:]


def _digests(build: Build) -> tuple[str, str | None]:
    return digest_of(build.model_dump()["reference"]), digest_of(build.samples) if build.samples else None
