"""An artifact as one request sees it."""

from urllib.parse import quote, urlencode

from epcache.domain.errors import Problem
from epcache_client.manifest import Disproof, EmbeddedForm, Manifest
from epcache_client.proof_gaps import gap_in
from epcache_client.spec import DEFAULT_MODEL_NAME
from epcache_client.wire import Build, CacheState, CompileResult, File, Proof


def disproved(key: str, disproof: Disproof) -> Problem:
    detail = f"The artifact was shown to be wrong: {disproof.detail} Compile the model again, which repairs it."
    return Problem("disproved", detail, key=key)


def embedded_form(manifest: Manifest) -> EmbeddedForm:
    if manifest.embedded is None:
        code, detail = manifest.embed_refusal or ("cannot_embed", "Use the separate form (do not embed).")
        raise Problem.from_document({"code": code, "detail": detail})
    return manifest.embedded


def files_of(manifest: Manifest, name: str, embed: bool) -> list[File]:
    base = f"/v1/artifacts/{manifest.key}/{'embedded' if embed else 'separate'}/"
    model = embedded_form(manifest) if embed else manifest.files[0]
    others = [] if embed else [File(**file.model_dump(), url=base + file.name) for file in manifest.files[1:]]
    return [File(name=name, size=model.size, sha256=model.sha256, url=base + quote(name, safe="")), *others]


def answer(
    manifest: Manifest, build: Build, proof: Proof, cache: CacheState, miss_reason: str | None = None
) -> CompileResult:
    """Raises if the artifact, good as it is, is not what `build` demands."""
    if manifest.disproved:
        raise disproved(manifest.key, manifest.disproofs[-1])
    report, name = manifest.report, build.name or DEFAULT_MODEL_NAME
    if report.nodes_on_cpu and not build.allow_cpu:
        left = "; ".join(
            f"{each.count} {each.operator}" + (f" ({each.reason})" if each.reason else "")
            for each in report.cpu_operators
        )
        raise Problem(
            "nodes_on_cpu",
            f"The request allows no node on the CPU, but {manifest.target} leaves these there: {left}. "
            "Change the model, or allow them (allow_cpu).",
        )
    if build.require and (gap := gap_in(proof, build.require)):
        raise Problem(
            "unproven",
            f"The request requires a proof of {build.require} for {manifest.target}. {gap} "
            "Or accept the result as it is, by requiring less (require).",
            verified=proof.verified,
        )
    url = f"/v1/artifacts/{manifest.key}"
    return CompileResult(
        **manifest.model_dump(include={"key", "target", "platform", "provider", "device", "provider_options"}),
        cache=cache,
        miss_reason=miss_reason,
        compatibility=manifest.compatibility,
        model=name,
        files=files_of(manifest, name, build.embed),
        manifest=url,
        tar=f"{url}/tar?{urlencode({'name': name, 'embed': str(build.embed).lower()})}",
        report=report.model_copy(update={"proof": proof}),
    )
