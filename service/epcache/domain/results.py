"""What a request gets: an artifact as it sees it, a hit or a miss, and the end of a job."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple
from urllib.parse import quote, urlencode

from ep_context.compile.backends import vendor_for
from epcache.domain.proofs import comparison_for
from epcache.domain.targets import Plan
from epcache_base.problems import Problem
from epcache_client.protocol.builds import Build, CacheState, CompileResult, File, Result, SelfTest
from epcache_client.protocol.manifest import Disproof, EmbeddedForm, Manifest
from epcache_client.protocol.models import Machine
from epcache_client.protocol.proof_gaps import gap_in
from epcache_client.protocol.reports import Proof
from epcache_client.protocol.spec import DEFAULT_MODEL_NAME
from epcache_client.vendors import run_time_part

_NAMED_OPERATORS = 3

Outcomes = dict[int, CompileResult | Problem]
"""By the position of the build in its job."""


class Hit(NamedTuple):
    """Every build of a request is cached."""

    results: list[CompileResult]


class Miss(NamedTuple):
    """Some builds of a request have to be compiled."""

    plans: list[Plan]
    """Of all its builds."""
    share_weights: bool
    cached: dict[int, CompileResult]
    groups: list[dict[int, Plan]]
    """The others, by position, as they are compiled together."""


def disproved(key: str, disproof: Disproof) -> Problem:
    """Return the refusal to hand out an artifact that was shown to be wrong."""
    detail = f"The artifact was shown to be wrong: {disproof.detail} Compile the model again, which repairs it."
    if disproof.withdrawn_token:
        detail = f"The artifact is no longer trusted. {disproof.detail} Compile the model again."
    return Problem("disproved", detail, key=key)


def embedded_form(manifest: Manifest) -> EmbeddedForm:
    """Return an artifact's embedded form, or raise why it has none."""
    if manifest.embedded is None:
        code, detail = manifest.embed_refusal or ("cannot_embed", "Use the separate form (do not embed).")
        raise Problem.from_document({"code": code, "detail": detail})
    return manifest.embedded


def files_of(manifest: Manifest, name: str, embed: bool) -> list[File]:
    """Return the files of one form, the model first and under `name`."""
    base = f"/v1/artifacts/{manifest.key}/{'embedded' if embed else 'separate'}/"
    model = embedded_form(manifest) if embed else manifest.files[0]
    others = [] if embed else [File(**file.model_dump(), url=base + file.name) for file in manifest.files[1:]]
    return [File(name=name, size=model.size, sha256=model.sha256, url=base + quote(name, safe="")), *others]


def result_for(
    manifest: Manifest, build: Build, proof: Proof, cache: CacheState, miss_reason: str | None = None
) -> CompileResult:
    """Return an artifact as `build` asks for it. Raises if it is disproved, or is less than `build` demands."""
    if manifest.disproved:
        raise disproved(manifest.key, manifest.disproofs[-1])
    report, name = manifest.report, build.name or DEFAULT_MODEL_NAME
    if report.nodes_on_cpu and not build.allow_cpu:
        left = "; ".join(
            f"{each.count} {each.operator}" + (f" ({each.reason})" if each.reason else "")
            for each in report.cpu_operators[:_NAMED_OPERATORS]
        )
        if others := report.cpu_operators[_NAMED_OPERATORS:]:
            left += f"; and {sum(each.count for each in others)} more"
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
    if build.allow_unproven is False and manifest.device != "cpu" and not is_comparable(manifest):
        raise Problem(
            "unproven",
            f"No output of the result for {manifest.target} can be compared with the source's, here or on a machine, "
            f"so it is not served. {gap_in(proof, 'outputs')} Or push a version that accepts this (allow_unproven).",
            verified=proof.verified,
            comparable=False,
        )
    url = f"/v1/artifacts/{manifest.key}"
    own = {"proof": proof, "reference": comparison_for(manifest, build), "versions": versions_in(manifest.fingerprint)}
    return CompileResult(
        **manifest.model_dump(include={"key", "target", "platform", "provider", "device"}),
        provider_options=manifest.provider_options | run_time_part(build.options, manifest.provider),
        self_test=_self_test_of(manifest, name, build),
        quantised=[File(**each.model_dump(), url=f"{url}/quantised/{each.name}") for each in manifest.quantised],
        cache=cache,
        miss_reason=miss_reason,
        compatibility=manifest.compatibility,
        model=name,
        files=files_of(manifest, name, build.embed),
        manifest=url,
        tar=f"{url}/tar?{urlencode({'name': name, 'embed': str(build.embed).lower()})}",
        report=report.model_copy(update=own),
    )


def is_comparable(manifest: Manifest) -> bool:
    """Return whether some output has been compared with the source's, or can be by a self-test."""
    return bool(manifest.self_test or any(proof.errors for proof in manifest.proofs))


def _self_test_of(manifest: Manifest, model: str, build: Build) -> SelfTest | None:
    if not (file := manifest.self_test):
        return None
    name, url = f"{model[: -len('.onnx')]}.{file.name}", f"/v1/artifacts/{manifest.key}/separate/{file.name}"
    return SelfTest(name=name, size=file.size, sha256=file.sha256, url=url, tolerance=build.tolerance or 0)


def versions_in(fingerprint: Mapping[str, str]) -> dict[str, str]:
    """Return the versions of the runtime and of the vendor's software in a target's fingerprint."""
    keys = ("onnxruntime", "plugin", *vendor_for(fingerprint.get("provider", "")).packages.version_keys)
    return {key: fingerprint[key] for key in keys if key in fingerprint}


def for_machine(result: Result, machine: Machine | None) -> Result:
    """Return a result with its provider options as the machine's system needs them."""
    if machine is None:
        return result
    vendor = vendor_for(result.provider)
    return result.with_options(lambda options: vendor.options_on(machine.platform, options))


def all_or_raise(builds: Sequence[Build], outcomes: Outcomes) -> list[CompileResult]:
    """Return the result of every build, or raise the one problem that stands for all their failures."""
    in_order = [outcomes[position] for position in range(len(builds))]
    problems = {position: each for position, each in enumerate(in_order) if isinstance(each, Problem)}
    if not problems:
        return [each for each in in_order if isinstance(each, CompileResult)]
    for problem in problems.values():
        # These are no fault of one build, and the caller's way out is the same as for a single one.
        if len(builds) == 1 or problem.status >= 500 or problem.code in ("missing_uploads", "workers_changed"):
            raise problem
    failures = [
        {"build": n, "target": builds[n].target, "name": builds[n].name or DEFAULT_MODEL_NAME, **problem.document()}
        for n, problem in problems.items()
    ]
    causes = " ".join(f"{each['name']} for {each['target']}: {each['detail']}" for each in failures)
    detail = f"{len(failures)} of {len(builds)} builds failed; the others are cached. {causes}"
    raise Problem("matrix_failed", detail, failures=failures)
