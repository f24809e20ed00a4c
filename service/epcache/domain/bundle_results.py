"""From the outcomes of a folder's builds to its bundle, or to the problem that says which models failed."""

import hashlib
from collections.abc import Mapping
from urllib.parse import quote

from epcache.domain.buckets import routing_of
from epcache.domain.bundle_layout import BundleLayout
from epcache_base.problems import Problem, listing
from epcache_client.protocol.builds import CacheState, CompileResult, File, ProblemDocument, StoredFile
from epcache_client.protocol.bundles import BundleResult, index_file
from epcache_client.protocol.layout import INDEX_FILE
from epcache_client.protocol.spec import OpenModel
from epcache_client.protocol.verification import Verified

_MAX_CAUSES = 4
_COSTLIEST_FIRST: tuple[CacheState, ...] = ("miss", "joined", "hit")


class BundleContents(OpenModel):
    """It is stored, so a field may be added but never changed or dropped."""

    format: int = 1
    artifacts: dict[str, str]
    """The key of each compiled model, by path."""
    failed: dict[str, ProblemDocument]
    files: list[StoredFile]
    """All that is no artifact's."""
    verified: dict[str, Verified] = {}
    """Of each model, as it was put together. A later proof must not change the index under a download."""


def failures_in(job_problem: Problem, layout: BundleLayout) -> dict[str, Problem]:
    """Return the problem of each model that failed, given that of their job. Raises one that is no model's fault."""
    chosen = layout.chosen
    if job_problem.code == "matrix_failed":
        of_job = ("build", "target", "name")
        failures = {
            chosen[each["build"]]: Problem.from_document({key: each[key] for key in each if key not in of_job})
            for each in job_problem.extra["failures"]
            if each["build"] < len(chosen)
        }
        return by_model(failures, layout)
    if len(chosen) == 1 and job_problem.is_rejection:
        return {layout.sources[chosen[0]]: job_problem}
    raise job_problem


def by_model(failures: Mapping[str, Problem], layout: BundleLayout) -> dict[str, Problem]:
    """Return the problem of each model, given those of graphs. A model fails with any of its parts."""
    # One that may pass the next time comes last, and so counts: it must not be remembered as the model's failure.
    in_order = sorted(failures, key=lambda graph: (not failures[graph].is_rejection, -len(graph)))
    found = {layout.sources[graph]: failures[graph] for graph in in_order}
    return dict(sorted(found.items()))


def require_usable(failures: Mapping[str, Problem], layout: BundleLayout) -> None:
    """Raise unless the bundle may be put together in spite of these failures."""
    for path, problem in failures.items():
        if not problem.is_rejection:  # it may well compile the next time
            problem.detail = f"{path}: {problem.detail}"
            raise problem
    total = len(set(layout.sources.values()))
    if not failures or (layout.keep_failed and len(failures) < total):
        return
    if len(layout.models) == 1 and any(model.parts for model in layout.models.values()):
        raise next(iter(failures.values()))  # as for a model on its own, which it may well have been
    by_cause: dict[str, list[str]] = {}
    for path, problem in failures.items():
        by_cause.setdefault(problem.detail, []).append(path)
    causes = [f"{listing(paths)}: {detail}" for detail, paths in by_cause.items()]
    causes[_MAX_CAUSES:] = ["`failures` has the rest."] * (len(causes) > _MAX_CAUSES)
    summary = "No model of the folder was compiled."
    if len(failures) < total:
        summary = f"{len(failures)} of {total} models failed; the others are cached."
        causes.append("To carry a model over as it is, use exclude or keep_failed.")
    documents = [{"path": path, **problem.document()} for path, problem in failures.items()]
    raise Problem("bundle_failed", " ".join([summary, *causes]), failures=documents)


def bundle_result(
    key: str, layout: BundleLayout, contents: BundleContents, results: Mapping[str, CompileResult]
) -> BundleResult:
    """Return a bundle with the files that its artifacts have now. `results` are by path."""
    url, first = f"/v1/bundles/{key}", results[min(results)]
    own = [results[path].files_at(path) for path in sorted(results)]
    plain = [File(**dict(each), url=f"{url}/files/{quote(each.name)}") for each in contents.files]
    # Models come before their blobs, as in any result. Those that share weights list the same blob.
    listed = [*(files[0] for files in own), *plain, *(blob for files in own for blob in files[1:])]
    listed += filter(None, (results[path].self_test_at(path) for path in sorted(results)))
    by_path: dict[str, File] = {}
    for file in listed:
        if by_path.setdefault(file.name, file).sha256 != file.sha256:
            raise Problem(
                "invalid_bundle", f"The folder's {file.name!r} has the name of a blob or a self-test. Rename it."
            )
    routings = {path: routing_of(list(model.parts), results) for path, model in sorted(layout.models.items())}
    result = BundleResult(
        **first.model_dump(include={"target", "platform", "provider", "device", "provider_options", "compatibility"}),
        key=key,
        cache=min((each.cache for each in results.values()), key=_COSTLIEST_FIRST.index),
        models=dict(sorted(results.items())),
        excluded=sorted(layout.models.keys() - set(layout.sources.values())),
        failed=contents.failed,
        verified=contents.verified,
        buckets={path: each for path, each in routings.items() if each},
        files=list(by_path.values()),
        url=url,
        tar=f"{url}/tar",
    )
    index = index_file(result)
    digest = hashlib.sha256(index).hexdigest()
    result.files.insert(0, File(name=INDEX_FILE, size=len(index), sha256=digest, url=f"{url}/files/{INDEX_FILE}"))
    return result
