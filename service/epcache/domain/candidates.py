"""The builds that could answer a machine, best first, and which error to give if none does."""

import contextlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeVar

from epcache.domain.target_fit import Fit, find_fits
from epcache.domain.targets import Targets
from epcache_base.problems import Problem
from epcache_client.protocol.builds import Build
from epcache_client.protocol.bundles import BundleRequest, request_for
from epcache_client.protocol.input_data import require_own_calibration
from epcache_client.protocol.models import Defaults, Machine, ModelVersion, ResolveRequest
from epcache_client.protocol.spec import BuildSpec, BundleOptions, Options, validated

REMEMBER_REJECTION_SECONDS = 600
_Result = TypeVar("_Result")


@dataclass
class Candidates:
    version: str | None
    """`NAME:VERSION`, for a named model."""
    builds: list[Build | BundleRequest]
    """Best first."""
    reasons: list[str]
    """Why there are no others."""
    stopgaps: Collection[str] = ()
    """The targets that are not tried once another has rejected the model."""

    def first(self, attempt: Callable[[Build | BundleRequest], _Result]) -> _Result:
        """Return what `attempt` gives for the best build that it does not refuse.

        Raises the refusal that says most, or `no_fit` with all of them. Any other error, such as a timeout, is raised
        at once: it says nothing against the target.
        """
        refusals: dict[str, Problem] = {}
        for build in self.builds:
            if build.target in self.stopgaps and any(each.is_rejection for each in refusals.values()):
                continue
            try:
                return attempt(build)
            except Problem as problem:
                if not problem.is_rejection and problem.code not in ("forbidden", "not_built", "no_worker"):
                    raise
                refusals[build.target] = problem
        # With these, something does fit. `no_fit` would hide that, and let a sidecar fall back on the source.
        telling = [each for each in refusals.values() if not each.is_rejection]
        telling += [each for each in refusals.values() if each.code == "unproven"]
        if telling or len(refusals) == 1:
            raise (telling or list(refusals.values()))[0]
        reasons = [*(f"{target}: {problem.detail}" for target, problem in refusals.items()), *self.reasons]
        raise Problem("no_fit", f"Nothing can be built for the machine. {' '.join(reasons)}", reasons=reasons)


def candidates_for(request: ResolveRequest, named: ModelVersion | None, targets: Targets) -> Candidates:
    """Return the builds for each target that fits. `named` is the request's version, or None for digests."""
    if named and request.files:
        raise Problem("invalid_request", "A named model has its own weight files. Leave `files` out.")
    if named:
        require_own_calibration(str(request.model), request.calibration)
    source = _source_of(request, named)
    defaults = named.defaults if named else Defaults()
    fits, reasons = [Fit(request.toolchain or defaults.toolchain, request.target or "")], list[str]()
    if request.machine:
        fits, reasons = find_fits(targets, request.machine, request.target)
    reasons += [f"The provider's own check refuses {each}." for each in request.refused]
    builds: list[Build | BundleRequest] = []
    for fit in fits:
        if fit.target not in request.refused:
            fields = _overlay(source | _defaults_for(fit, defaults, targets), request) | fit.fields
            fields["options"] = {**fields.get("options", {}), **fit.options, **request.options}
            fields["allow_unproven"] = _allows_unproven(fit, defaults, targets) if named else None
            # A version's data serves any shapes, but only a build that quantises.
            own = named.source.calibration if named and fields.get("quantize") else {}
            fields["calibration"] = own or request.calibration
            shares = fields.pop("share_weights", request.share_weights)
            if shares is None and _is_only_emulated(fit, request, targets):
                shares = False
            if "folder" in source:  # a machine names its result before it knows that the model is a bundle
                builds.append(validated(BundleRequest, fields | {"name": None, "share_weights": shares}))
            else:
                request.refuse_for_one_model(str(request.model), has_buckets=bool(fields["buckets"]))
                builds.append(request_for(validated(Build, fields), shares))
    stopgaps = [fit.target for fit in fits if fit.is_stopgap]
    return Candidates(named.reference if named else None, builds, reasons, stopgaps)


def what_fits(machine: Machine, wanted: str | None, targets: Targets) -> object:
    """Return all that a result depends on of a machine. Many whose descriptions differ have the same."""
    devices = sorted({(each.provider, each.device) for each in machine.devices})
    return find_fits(targets, machine, wanted).fits, machine.platform, devices


def _source_of(request: ResolveRequest, named: ModelVersion | None) -> dict[str, Any]:
    """Return the fields that name the files: those of a `Source`, or of a `FolderSource`."""
    own = request.values_of(BundleOptions)
    if named and named.bundle:
        return {"folder": named.source.files, "samples": named.source.samples, **dict(named.bundle), **own}
    if request.folder:
        return {"folder": request.folder, **own}
    request.refuse_for_one_model(str(request.model), has_buckets=True)  # that is known only with the defaults
    return named.source.model_dump() if named else {"model": request.model, "files": request.files}


def _defaults_for(fit: Fit, defaults: Defaults, targets: Targets) -> dict[str, Any]:
    """Return a version's defaults without those that the target cannot take, such as another vendor's options."""
    fields = defaults.values_of(Defaults)
    for name, value in defaults.values_of(BuildSpec).items():
        try:
            targets.resolve(BuildSpec(**{name: value} | fit.fields))
        except Problem as problem:
            if problem.code in ("unsupported_precision", "option_not_allowed", "budget_too_small"):
                del fields[name]
    return fields


def _allows_unproven(fit: Fit, defaults: Defaults, targets: Targets) -> bool | None:
    """Return False unless the version accepts a result that nobody can check. A machine has no say in that."""
    with contextlib.suppress(Problem):  # the build will say what is wrong with its target
        if targets.resolve(BuildSpec(**fit.fields))["target"]["device"] == "cpu":
            return None
    return None if defaults.allow_unproven or defaults.require == "load" else False


def _is_only_emulated(fit: Fit, request: ResolveRequest, targets: Targets) -> bool:
    """Return whether a machine has named a target whose device it lacks. An emulator loads no shared blob."""
    if request.machine and request.target:
        with contextlib.suppress(Problem):  # the build will say what is wrong with its target
            target = targets.resolve(BuildSpec(**fit.fields))["target"]
            devices = {(each.provider, each.device) for each in request.machine.devices}
            return (target["provider"], target["device"]) not in devices
    return False


def _overlay(inherited: dict[str, Any], request: ResolveRequest) -> dict[str, Any]:
    fields = inherited | request.values_of(Options)
    # A node that the version keeps on the CPU is wrong on the device, whoever asks.
    fields["cpu"] = [*inherited.get("cpu", []), *request.cpu]
    fields["self_test_samples"] = inherited.get("self_test_samples")  # only their owner gives samples away
    for option in ("ranges", "fix"):
        fields[option] = inherited.get(option, {}) | getattr(request, option)
        if fields[option] != inherited.get(option, {}):
            fields["samples"] = {}  # the version's may have other values
    # What the machine says of the proof overrides a default that contradicts it.
    if request.require == "outputs":
        fields["verify"] = "outputs"
    elif request.verify == "load" and fields.get("require"):
        fields["require"] = "load"
    own_shapes = {"dims": request.dims, "shapes": request.shapes}
    if any(own_shapes.values()) and own_shapes != {name: inherited.get(name, {}) for name in own_shapes}:
        fields |= own_shapes | {"samples": {}}  # the samples have the version's shapes
    # A dimension has a size or buckets, as the machine says. A whole shape may fix any dimension.
    unfixed = {dim: sizes for dim, sizes in inherited.get("buckets", {}).items() if dim not in request.dims}
    fields["buckets"] = request.buckets or ({} if request.shapes else unfixed)
    if request.buckets and not any(own_shapes.values()):
        dims = {dim: size for dim, size in inherited.get("dims", {}).items() if dim not in request.buckets}
        fields |= {"dims": dims, "shapes": {}}
    return fields
