"""What a request for a folder means: the builds of each chosen model, and the files that are carried over."""

import contextlib
import functools
import posixpath
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from ep_context.compile.messages import Target
from epcache.domain import chat, keys
from epcache.domain.buckets import graphs_by_size
from epcache.domain.targets import Targets, groups_of
from epcache_base.digests import digest_of
from epcache_base.dimensions import is_placeholder
from epcache_base.paths import normal_path
from epcache_base.problems import Code, Problem, listing
from epcache_client.protocol.builds import MAX_BUILDS, BatchRequest, Build
from epcache_client.protocol.bundles import BundleRequest, FolderSource
from epcache_client.protocol.input_data import check_source
from epcache_client.protocol.layout import INDEX_FILE, for_model, is_model, matches, split_scope
from epcache_client.protocol.spec import BuildSpec, BundleOptions, DeliveryOptions, OpenModel, Options, validated
from epcache_client.vendors import run_time_part, vendor_named

BUNDLE_VERSION = 2
"""Raise it with any change that makes the same artifacts give another folder."""
_NO_DEMANDS = ("force", "allow_unproven")
"""A machine sets the second where whoever built the bundle did not, and must find it all the same."""


class Outline(OpenModel):
    """What a bundle must know of a model before it is compiled. It is stored beside the model's blob."""

    error: tuple[str, str] | None = None
    """Why it could not be read, as a code and a detail."""
    weights: list[str] = []
    """The locations of its weight files, as it spells them."""
    inputs: list[str] = []
    optional_inputs: list[str] | None = None
    """Those that have an initializer. Earlier releases did not list them."""
    dims: list[str] = []
    """As the inputs spell them, with placeholders such as `?`."""

    @property
    def all_inputs(self) -> list[str]:
        return [*self.inputs, *(self.optional_inputs or [])]

    def answers(self, request: BuildSpec) -> bool:
        """Return False if an earlier release has stored it, and left out inputs that the request may name."""
        named = {split_scope(entry)[1] for entry in (*request.shapes, *request.ranges, *request.fix)}
        return bool(self.error) or self.optional_inputs is not None or named <= set(self.inputs)

    @property
    def is_final(self) -> bool:
        """Whether reading the model again, with other limits, would give the same."""
        return self.error is None or self.error[0] == "invalid_model"


class LaidOutModel(OpenModel):
    weights: list[str]
    """Their paths in the folder."""
    request_key: str | None = None
    """Null for a model that is not compiled under its own path."""
    parts: dict[str, str] = {}
    """If it is compiled as several graphs instead: the request key of each, by its path in the bundle."""
    keeps_source: bool = False
    """Whether it is carried over beside its parts."""

    def request_keys(self, path: str) -> dict[str, str]:
        """Return the request key of each of its graphs by path, where its own is `path`."""
        return {path: self.request_key} if self.request_key else self.parts


class BundleLayout(OpenModel):
    """It is stored, so a field may be added but never changed or dropped."""

    format: int = 1
    folder: dict[str, str]
    """The source's digests, by path."""
    models: dict[str, LaidOutModel]
    embed: bool
    keep_failed: bool
    run_time_options: dict[str, str] = {}
    """The request's, apart from defaults. They are in no artifact's key, but the folder's configuration has them."""

    @property
    def chosen(self) -> list[str]:
        """The paths of the graphs that are compiled, in the order of their job's builds."""
        return sorted(self.sources)

    @functools.cached_property
    def sources(self) -> dict[str, str]:
        """The model that each of those graphs is made of."""
        return {graph: path for path, model in self.models.items() for graph in model.request_keys(path)}

    def request_key(self, graph: str) -> str:
        """Return the request key of a graph that is compiled."""
        return self.models[self.sources[graph]].request_keys(self.sources[graph])[graph]

    def carried(self, graphs: Collection[str]) -> dict[str, str]:
        """Return the digests of the files that stay as they are, when the graphs at these paths are compiled."""
        compiled = {path for path in (self.sources[each] for each in graphs) if not self.models[path].keeps_source}
        replaced = {each for path in compiled for each in (path, *self.models[path].weights)}
        needed = {each for path, model in self.models.items() if path not in compiled for each in model.weights}
        return {path: digest for path, digest in self.folder.items() if path in needed or path not in replaced}


class BundlePlan(NamedTuple):
    key: str
    target: str
    layout: BundleLayout
    batch: BatchRequest


def models_of(source: FolderSource) -> dict[str, str]:
    """Return the digest of each model of a folder, by path. Raises for a folder that cannot become a bundle."""
    files = source.kept_files()
    if INDEX_FILE in files:
        detail = f"The folder has an {INDEX_FILE}, so it is a result of epcache. Give the folder that it was made from."
        raise Problem("already_compiled", detail)
    folders = {".", INDEX_FILE}.union(*map(_folders_of, files))
    if clashes := sorted(folders & files.keys() | {path for path in files if path.startswith(f"{INDEX_FILE}/")}):
        raise Problem("invalid_bundle", f"{listing(clashes)} would be both a file and a folder. Rename it.")
    models = {path: files[path] for path in sorted(filter(is_model, files))}
    if not models:
        raise Problem("no_model", f"The folder has no .onnx file. It holds: {listing(sorted(files))}.")
    if len(models) > MAX_BUILDS:
        detail = f"The folder has {len(models):,} models, and the limit is {MAX_BUILDS}. Leave some out (omit)."
        raise Problem("too_large", detail)
    _chosen(source, models)
    return models


def plan_bundle(
    request: BundleRequest, outlines: Mapping[str, Outline], targets: Targets, configs: Mapping[str, bytes] = {}
) -> BundlePlan:
    """Return the plan for a folder, given its models' outlines by digest, and the contents of its `chat_configs`.

    Each build is the one that its model would have alone, so the two share their artifact.
    """
    check_source(dict(request))
    files = request.kept_files()
    models = {path: outlines[digest] for path, digest in models_of(request).items()}
    sized = (*request.dims, *request.buckets)
    _require_known(sized, models, "dimension", "unknown_dimension", lambda outline: outline.dims)
    named = (*request.shapes, *request.ranges, *request.fix)
    _require_known(named, models, "input", "unknown_input", lambda outline: outline.all_inputs)
    scoped = (*request.cpu, *request.samples, *request.calibration)
    _require_matches(dict.fromkeys(filter(None, (split_scope(name)[0] for name in scoped))), models)

    target = targets.resolve(request)["target"]
    whole = {path: _build(request, files, path, models[path]) for path in _chosen(request, models)}
    decoders = chat.decoders_in(configs)
    if not any(map(chat.is_config, files)):
        chat.require_decoder(next(iter(whole.values())))
    graphs = {path: _graphs(path, build, target, decoders.get(path)) for path, build in whole.items()}
    if not (builds := _all_builds(graphs, files)):
        raise Problem("no_model", f"{listing(whole)} stay on the CPU in their pipeline, and no other model is chosen.")
    has_parts = any(len(own) > 1 or (own and path in decoders) for path, own in graphs.items())
    plans = dict(enumerate(map(targets.plan, builds.values())))
    share_weights = target["shares_weights"] and _shares_weights(request, has_parts=has_parts)
    request_keys: dict[int, str] = {}
    for group in groups_of(plans, share_weights):
        request_keys |= dict(zip(group, keys.request_keys(list(group.values())), strict=True))
    key_of = {path: request_keys[position] for position, path in enumerate(builds)}
    provider = plans[0].target["provider"]
    chosen = run_time_part(request.options, provider).items()
    layout = BundleLayout(
        folder=files,
        models={
            path: LaidOutModel(
                weights=list(_weights(files, path, outline).values()),
                request_key=key_of.get(path),
                parts={graph: key_of[graph] for graph in graphs.get(path, ()) if graph != path},
                keeps_source=any(build.buckets for build in graphs.get(path, {}).values()),
            )
            for path, outline in models.items()
        },
        embed=request.embed,
        keep_failed=request.keep_failed,
        run_time_options=dict(sorted(chosen - vendor_named(provider).npu_options.items())),
    )
    # What is demanded of a model decides whether it counts as failed.
    demands = {name: value for name, value in request.values_of(DeliveryOptions).items() if name not in _NO_DEMANDS}
    demands |= layout.run_time_options
    key = digest_of(["bundle", BUNDLE_VERSION, files, key_of, demands, request.samples, request.keep_failed])
    batch = BatchRequest(builds=list(builds.values()), share_weights=share_weights)
    return BundlePlan(key, plans[0].target["name"], layout, batch)


def source_digests(folder: Mapping[str, str], outlines: Mapping[str, Outline]) -> list[str]:
    """Return the source digest of each model of a folder that has an outline."""
    digests = []
    for path, model in folder.items():
        if is_model(path) and model in outlines:
            weights = {location: folder[each] for location, each in _weights(folder, path, outlines[model]).items()}
            digests.append(keys.source_digest(model, weights))
    return digests


def chat_configs(request: BundleRequest, targets: Targets) -> dict[str, str]:
    """Return the digests, by path, of the configurations that `plan_bundle` has to read."""
    wanted = chat.wants_pipeline(request, targets.resolve(request)["target"])
    return {path: digest for path, digest in request.kept_files().items() if wanted and chat.is_config(path)}


def _graphs(path: str, build: Build, target: Target, decoder: chat.Decoder | None) -> dict[str, Build]:
    """Return the builds of one model, by their paths in the bundle."""
    if decoder:
        return chat.graphs_of_decoder(path, build, decoder)
    return graphs_by_size(path, build.model_copy(update=dict.fromkeys(chat.CHAT_OPTIONS)), target)


def _all_builds(graphs: Mapping[str, Mapping[str, Build]], files: Collection[str]) -> dict[str, Build]:
    """Return the build of every graph of every model, in the order of their paths."""
    builds: dict[str, Build] = {}
    for path, own in graphs.items():
        if taken := sorted(graph for graph in own if graph != path and (graph in files or graph in builds)):
            raise Problem("invalid_bundle", f"A graph of {path!r} is saved as {taken[0]!r}, which is taken. Rename it.")
        builds |= own
    if len(builds) > MAX_BUILDS:
        raise Problem("too_large", f"The folder makes {len(builds):,} graphs, and the limit is {MAX_BUILDS}.")
    return dict(sorted(builds.items()))


def _shares_weights(request: BundleRequest, *, has_parts: bool) -> bool:
    """Return what was asked. By default parts share, unless each would embed the blob, or be cut to a budget."""
    if request.share_weights is not None:
        return request.share_weights
    return has_parts and not (request.embed or request.memory_budget)


def _folders_of(path: str) -> set[str]:
    return {path[:position] for position, character in enumerate(path) if character == "/"}


def _chosen(options: BundleOptions, models: Collection[str]) -> list[str]:
    _require_matches((*options.include, *options.exclude), models)
    chosen = [path for path in models if matches(path, options.include or ["*"]) and not matches(path, options.exclude)]
    if not chosen:
        raise Problem("no_model", f"`include` and `exclude` leave none of the models to compile: {listing(models)}.")
    return chosen


def _require_matches(patterns: Iterable[str], models: Collection[str]) -> None:
    for pattern in patterns:
        if not any(matches(path, [pattern]) for path in models):
            raise Problem("no_model", f"{pattern!r} fits none of the folder's models: {listing(models)}.")


def _require_known(
    given: Iterable[str], models: Mapping[str, Outline], what: str, code: Code, names_of: Callable[[Outline], list[str]]
) -> None:
    """Raise for a name that none of the models it is meant for has. That some lack it is no error."""
    for entry in given:
        pattern, name = split_scope(entry)
        _require_matches([pattern or "*"], models)
        meant = [outline for path, outline in models.items() if matches(path, [pattern or "*"])]
        known = sorted({each for outline in meant for each in names_of(outline)})
        if name not in known and not any(outline.error for outline in meant):
            subject = f"No model that {pattern!r} fits" if pattern else "No model of the folder"
            if code == "unknown_dimension":
                known = [each for each in known if not is_placeholder(each)]
            valid = listing(known[:12]) + (f" and {len(known) - 12} more" if len(known) > 12 else "")
            hint = " To name some models only, end their pattern in .onnx or *." if ":" in name else ""
            raise Problem(code, f"{subject} has the {what} {name!r}. They have {valid}.{hint}")


def _build(request: BundleRequest, files: Mapping[str, str], path: str, outline: Outline) -> Build:
    dims, inputs = for_model(request.dims, path), outline.all_inputs
    own = {
        "model": files[path],
        "name": posixpath.basename(path),
        "files": {location: files[each] for location, each in _weights(files, path, outline).items()},
        "samples": for_model(request.samples, path),
        "calibration": _calibration_for(request, path),
        "dims": {name: size for name, size in dims.items() if name in outline.dims},
        "buckets": {name: sizes for name, sizes in for_model(request.buckets, path).items() if name in outline.dims},
        "shapes": {name: shape for name, shape in for_model(request.shapes, path).items() if name in inputs},
        "ranges": {name: ends for name, ends in for_model(request.ranges, path).items() if name in inputs},
        "fix": {name: number for name, number in for_model(request.fix, path).items() if name in inputs},
        "cpu": list(for_model(dict.fromkeys(request.cpu), path)),
    }
    return validated(Build, request.values_of(Options) | own)


def _calibration_for(request: BundleRequest, path: str) -> dict[str, str]:
    """Return a model's own calibration data, or else that without a pattern. The two would have other inputs."""
    scoped = {name: digest for name, digest in request.calibration.items() if split_scope(name)[0]}
    found = for_model(scoped, path) or for_model(request.calibration, path)
    if request.quantize and not found:
        advice = f"Supply some as {path}:PATH, widen a pattern to it, or exclude it, which leaves it as it is."
        raise Problem("invalid_request", f"{path!r} has no calibration data, so it cannot be quantised. {advice}")
    return found


def _weights(files: Collection[str], path: str, outline: Outline) -> dict[str, str]:
    """Return the path in the folder for each location that the model names. The compile reports those that lack one."""
    paths = {}
    for location in outline.weights:
        with contextlib.suppress(Problem):
            paths[normal_path(location)] = posixpath.join(posixpath.dirname(path), normal_path(location))
    return {location: each for location, each in paths.items() if each in files}
