"""What `buckets` makes of one model: a build for each size, and then the table that an application routes by."""

import itertools
import math
import posixpath
from collections.abc import Iterable, Mapping, Sequence

from ep_context.compile.messages import Target
from epcache_base.problems import Problem, listing
from epcache_client.protocol.buckets import BucketedModel
from epcache_client.protocol.builds import Build, CompileResult

MAX_GRAPHS = 32
"""For one model."""


def graphs_by_size(path: str, build: Build, target: Target) -> dict[str, Build]:
    """Return the build of each graph of a model, by its path in the bundle.

    Each has its sizes as `dims`, and as its only buckets, which has its padding proven.
    """
    if fixed := sorted(build.buckets.keys() & build.dims.keys()):
        raise Problem("invalid_request", f"{listing(fixed)} has both a size (dim) and buckets. Drop one.")
    if (count := math.prod(map(len, build.buckets.values()))) > MAX_GRAPHS:
        detail = f"The buckets make {count:,} graphs of {path!r}, and the limit is {MAX_GRAPHS}. Give fewer sizes."
        raise Problem("too_large", detail)
    if not (build.buckets and target["static_shapes"]):
        return {path: build.model_copy(update={"buckets": {}})}
    graphs = {}
    for sizes in itertools.product(*build.buckets.values()):
        own = dict(zip(build.buckets, sizes, strict=True))
        graph = f"{path[: -len('.onnx')]}.{'x'.join(map(str, sizes))}.onnx"
        buckets = {dim: [size] for dim, size in own.items()}
        graphs[graph] = build.model_copy(
            update={"name": posixpath.basename(graph), "dims": build.dims | own, "buckets": buckets}
        )
    return graphs


def require_single_graphs(builds: Iterable[Build]) -> None:
    """Raise `invalid_request` for a build whose buckets need a bundle, where the reply has one artifact for each."""
    for build in builds:
        if any(sizes != [build.dims.get(dim)] for dim, sizes in build.buckets.items()):
            raise Problem(
                "invalid_request",
                "With buckets the result is a bundle, which this reply cannot hold. Ask /v1/compile, /v1/bundles or "
                "/v1/resolve, or use Client.compile_bundle.",
            )


def routing_of(graphs: Sequence[str], results: Mapping[str, CompileResult]) -> BucketedModel | None:
    """Return how an input finds its way to these graphs of one model; None unless they are its compiled buckets."""
    found = {path: results[path].report.preparation.get("padding") for path in graphs if path in results}
    described = [{**each, "model": path} for path, each in found.items() if each]
    if not described:
        return None
    described.sort(key=lambda each: (math.prod(each["sizes"].values()), each["model"]))
    return BucketedModel.model_validate({**described[0]["source"], "graphs": described})
