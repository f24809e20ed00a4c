"""Which targets there are, and what a build means for the one that it names."""

import contextlib
import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

from ep_context.compile.backends import VENDORS, template_for, vendor_for
from ep_context.compile.messages import Probed, Recipe, Target
from epcache.domain.budget import budget_of
from epcache.domain.errors import Outage
from epcache_base.problems import Problem, listing
from epcache_client.protocol.builds import Build
from epcache_client.protocol.listings import TargetInfo, TargetList
from epcache_client.protocol.spec import DEFAULT_TOOLCHAIN, BuildSpec
from epcache_client.vendors import run_time_part, vendor_named


@dataclass(frozen=True)
class Plan:
    """A build, with its target resolved."""

    build: Build
    recipe: Recipe
    shares_blob: bool = True
    """Whether it does so with any others of its group. A decoder's graphs are a group even if not."""

    @property
    def target(self) -> Target:
        return self.recipe["target"]

    @property
    def fingerprint(self) -> dict[str, str]:
        return self.target["fingerprint"]

    @property
    def spec(self) -> dict[str, Any]:
        """The options of `BuildSpec` that are set, without the provider's that act only at run time."""
        options = _compile_time_part(self.build.options, self.target)
        return self.build.model_copy(update={"options": options}).values_of(BuildSpec)

    def resolved_spec(self, *without: str) -> dict[str, Any]:
        """Return the whole build specification, but for the fields in `without`, with names replaced by their meaning.

        A field that has its default is left out, so that a new option changes no existing key.
        """
        resolved = {"toolchain": self.fingerprint, "precision": self.recipe["precision"]}
        spec = self.spec | resolved
        if spec.pop("self_test_samples", None) and self.build.samples:  # they are then part of the artifact
            spec["self_test_samples"] = self.build.samples
        if self.build.quantize:
            spec |= {"max_error": self.build.error_budget, "calibration": calibration_digest(self.build.calibration)}
        return {name: value for name, value in spec.items() if name not in without}


def calibration_digest(files: Mapping[str, str]) -> str:
    """Return a digest of calibration data, whatever its sets are called."""
    sets: dict[str, list[str]] = {}
    for path, digest in sorted(files.items()):
        folder, _, name = path.rpartition("/")
        is_part = name.endswith(".pb")
        sets.setdefault(folder if is_part else path, []).append(f"{name} {digest}" if is_part else digest)
    return hashlib.sha256(repr(sorted(sets.values())).encode()).hexdigest()


class Catalog(Protocol):
    def toolchains(self) -> list[str]:
        """Return the toolchains' names."""

    def offer(self, toolchain: str, wanted: str | None = None) -> Probed:
        """Return a toolchain's targets. If one is `wanted` by name, the others may be left out."""


def merge(offers: Iterable[Probed]) -> Probed:
    """Join offers into one. Where they have the same name, the later one wins."""
    targets: dict[str, Target] = {}
    unavailable: dict[str, str] = {}
    aliases: dict[str, str] = {}
    for offer in offers:
        targets |= {target["name"]: target for target in offer["targets"]}
        unavailable |= offer["unavailable"]
        aliases |= offer["aliases"]
    unavailable = {name: reason for name, reason in unavailable.items() if name not in targets}
    return {"targets": list(targets.values()), "unavailable": unavailable, "aliases": aliases}


class Targets:
    def __init__(self, catalog: Catalog, aliases: Mapping[str, str]) -> None:
        self.catalog = catalog
        self._aliases = aliases

    def describe(self, toolchain: str) -> TargetList:
        """Return the public listing of what a request with this toolchain can name."""
        offer = self.catalog.offer(toolchain)
        listed = {target["name"]: _info(toolchain, target) for target in offer["targets"]}
        if toolchain == DEFAULT_TOOLCHAIN:
            for other, target in self.of_all_toolchains([]):
                listed.setdefault(target["name"], _info(other, target))
        return TargetList(
            toolchain=toolchain,
            toolchains=self.catalog.toolchains(),
            aliases={**offer["aliases"], **self._aliases},
            targets=list(listed.values()),
            unavailable={name: reason for name, reason in offer["unavailable"].items() if name not in listed},
        )

    def of_all_toolchains(self, reasons: list[str]) -> list[tuple[str, Target]]:
        """Return every toolchain's targets. A toolchain that does not work adds to `reasons` instead."""
        offered = []
        for toolchain in self.catalog.toolchains():
            try:
                offered += [(toolchain, target) for target in self.catalog.offer(toolchain)["targets"]]
            except Problem as problem:
                if isinstance(problem, Outage) or problem.code == "no_worker":
                    raise
                reasons.append(problem.detail)
        return offered

    def plan(self, build: Build) -> Plan:
        """Resolve a build, and give it the concrete target's name, which means the same to every worker."""
        toolchain, target = self._locate(build)
        return Plan(build.model_copy(update={"target": target["name"], "toolchain": toolchain}), _recipe(build, target))

    def resolve(self, options: BuildSpec) -> Recipe:
        """Return the recipe for `options`, or raise a `Problem` if the target cannot follow them. It needs no model."""
        return _recipe(options, self._locate(options)[1])

    def find(self, name: str, toolchain: str) -> Target:
        """Return the target that a name or an alias means in just that toolchain."""
        name = self._aliases.get(name, name)
        offer = self.catalog.offer(toolchain, name)
        name = offer["aliases"].get(name, name)
        by_name = {each["name"]: each for each in offer["targets"]}
        template = template_for(name)
        listed = template.name if template and name not in by_name else name
        if (target := by_name.get(listed)) and not (template and name == template.name):
            return template.fill(target, name) if template and name != listed else target
        if reason := offer["unavailable"].get(listed):
            raise Problem("target_unavailable", f"The target {name!r} cannot be built here: {reason}.")
        known = self.describe(toolchain)
        valid = [*known.aliases, *(each.name for each in known.targets)]
        hints = "".join(f" {each.template.hint}" for each in VENDORS if each.template and each.template.name in valid)
        raise Problem("unknown_target", f"There is no target {name!r}. Choose from {listing(valid)}.{hints}")

    def _locate(self, options: BuildSpec) -> tuple[str, Target]:
        """Return the target and its toolchain. Unless one is named, that is the first which has the target."""
        try:
            return options.toolchain, self.find(options.target, options.toolchain)
        except Problem as problem:
            if options.toolchain != DEFAULT_TOOLCHAIN or problem.code not in ("unknown_target", "target_unavailable"):
                raise
            for toolchain in (each for each in self.catalog.toolchains() if each != DEFAULT_TOOLCHAIN):
                with contextlib.suppress(Problem):
                    return toolchain, self.find(options.target, toolchain)
            raise


def _info(toolchain: str, target: Target) -> TargetInfo:
    shown = {
        "allowed_options": [*_allowed_options(target)],
        "proven_by": target["prover"],
        "stands_for": stands_for(target["name"]),
    }
    return TargetInfo.model_validate({**target, **shown, "toolchain": toolchain})


def _recipe(options: BuildSpec, target: Target) -> Recipe:
    precision = options.precision or target["precisions"][0]
    if precision not in target["precisions"]:
        offered = listing(target["precisions"])
        raise Problem("unsupported_precision", f"{target['name']} computes in {offered}, not {precision!r}.")
    _check_provider_options(options.options, target)
    budget_of(target, options)  # refuses one that is too small
    defaults = dict(vendor_named(target["provider"]).npu_options) if target["device"] == "npu" else {}
    unset = {name: value for name, value in defaults.items() if name not in target["options"]}
    return {"target": target, "precision": precision, "options": unset | _compile_time_part(options.options, target)}


def _compile_time_part(options: dict[str, str], target: Target) -> dict[str, str]:
    return dict(sorted(options.items() - run_time_part(options, target["provider"]).items()))


def _allowed_options(target: Target) -> dict[str, str]:
    run_time = vendor_named(target["provider"]).run_time_options
    return {name: pattern for name, pattern in run_time.items() if pattern} | target["allowed_options"]


def listed_name(target: str) -> str:
    """Return the name under which a catalog lists a target: that of its template, or else its own."""
    return template.name if (template := template_for(target)) else target


def stands_for(target: str) -> Mapping[str, str]:
    """Return the known names that fill a template in, each with its hardware; none for any other target."""
    return template.known if (template := template_for(target)) and template.name == target else {}


def groups_of(plans: Mapping[int, Plan], share_weights: bool) -> list[dict[int, Plan]]:
    """Return the plans, by position, in the groups that are built together."""
    groups: list[dict[int, Plan]] = []
    for position, given in plans.items():
        plan = replace(given, shares_blob=share_weights and given.target["shares_weights"])
        if group := next((each for each in groups if _belongs_with(plan, next(iter(each.values())))), None):
            group[position] = plan
        else:
            groups.append({position: plan})
    return groups


def is_other_graph(plan: Plan, other: Plan) -> bool:
    """Return whether the two are the prompt graph and the step graph of one decoder, which are proven together."""
    if {plan.build.decoder_graph, other.build.decoder_graph} != {"prompt", "step"}:
        return False
    has_same_source = (plan.build.model, plan.build.files) == (other.build.model, other.build.files)
    return has_same_source and plan.resolved_spec("decoder_graph") == other.resolved_spec("decoder_graph")


def _belongs_with(plan: Plan, other: Plan) -> bool:
    return _compile_alike(plan, other) if plan.shares_blob else is_other_graph(plan, other)


def _compile_alike(plan: Plan, other: Plan) -> bool:
    of_one_model = (*BuildSpec.fields_for_passes(), "self_test_samples", "calibration")
    same_toolchain = plan.build.toolchain == other.build.toolchain
    return same_toolchain and plan.resolved_spec(*of_one_model) == other.resolved_spec(*of_one_model)


def _check_provider_options(options: dict[str, str], target: Target) -> None:
    allowed = _allowed_options(target)
    for name, value in options.items():
        if name not in allowed:
            detail = f"A request may not set the option {name!r} of {target['name']}. Allowed: {listing(allowed)}."
            raise Problem("option_not_allowed", detail)
        if not re.fullmatch(allowed[name], value):
            raise Problem("option_not_allowed", f"The option {name!r} must match {allowed[name]}; {value!r} does not.")
    vendor_for(target["provider"]).check(target, options)
