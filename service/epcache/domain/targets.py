"""What a build means for the target that it names."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ep_context.compile.backends import VENDORS, vendor_for
from ep_context.compile.messages import Probed, Recipe, Target
from epcache.domain.budget import Budget
from epcache.domain.catalog import Catalog
from epcache.domain.errors import Problem, listing
from epcache_client.spec import BuildSpec
from epcache_client.wire import Build, TargetInfo, TargetList


@dataclass(frozen=True)
class Plan:
    """A build, with its target resolved."""

    build: Build
    recipe: Recipe

    @property
    def target(self) -> Target:
        return self.recipe["target"]

    @property
    def fingerprint(self) -> dict[str, str]:
        return self.target["fingerprint"]

    def resolved_spec(self, *without: str) -> dict[str, Any]:
        """Return the whole build specification, but for the fields in `without`, with names replaced by their meaning.

        A field that has its default is left out, so that a new option changes no existing key.
        """
        resolved = {"toolchain": self.fingerprint, "precision": self.recipe["precision"]}
        spec = self.build.values_of(BuildSpec) | resolved
        return {name: value for name, value in spec.items() if name not in without}


class Targets:
    def __init__(self, catalog: Catalog, aliases: Mapping[str, str]) -> None:
        self.catalog = catalog
        self._aliases = aliases

    def describe(self, toolchain: str) -> TargetList:
        """Return the public listing of a toolchain's targets."""
        offer = self.catalog.offer(toolchain)
        shown = ({**t, "allowed_options": [*t["allowed_options"]], "proven_by": t["prover"]} for t in offer["targets"])
        return TargetList(
            toolchain=toolchain,
            toolchains=self.catalog.toolchains(),
            aliases={**offer["aliases"], **self._aliases},
            targets=[TargetInfo.model_validate(target) for target in shown],
            unavailable=offer["unavailable"],
        )

    def plan(self, build: Build) -> Plan:
        """Resolve a build, and give it the concrete target's name, which means the same to every worker."""
        recipe = self.resolve(build)
        return Plan(build.model_copy(update={"target": recipe["target"]["name"]}), recipe)

    def resolve(self, options: BuildSpec) -> Recipe:
        """Return the recipe for `options`, or raise a `Problem` if the target cannot follow them. It needs no model."""
        name = self._aliases.get(options.target, options.target)
        offer = self.catalog.offer(options.toolchain, name)
        target = self._find(offer["aliases"].get(name, name), offer, options.toolchain)
        precision = options.precision or target["precisions"][0]
        if precision not in target["precisions"]:
            offered = listing(target["precisions"])
            raise Problem("unsupported_precision", f"{target['name']} computes in {offered}, not {precision!r}.")
        _check_provider_options(options.options, target)
        if options.memory_budget:
            _check_budget(Budget(options.memory_budget), target)
        return {"target": target, "precision": precision, "options": options.options}

    def _find(self, name: str, offer: Probed, toolchain: str) -> Target:
        listed = listed_name(name)
        target = next((each for each in offer["targets"] if each["name"] == listed), None)
        vendor = vendor_for(target["provider"] if target else "")
        if target and name != vendor.template:
            return target if name == listed else vendor.fill_template(target, name)
        if reason := offer["unavailable"].get(listed):
            raise Problem("target_unavailable", f"The target {name!r} cannot be built here: {reason}.")
        known = self.describe(toolchain)
        valid = [*known.aliases, *(each.name for each in known.targets)]
        hints = "".join(f" {each.template_hint}" for each in VENDORS if each.template in valid)
        raise Problem("unknown_target", f"There is no target {name!r}. Choose from {listing(valid)}.{hints}")


def listed_name(target: str) -> str:
    """Return the name under which a catalog lists a target: that of its template, or else its own."""
    return next((each.template for each in VENDORS if each.template and each.matches_template(target)), target)


def groups_of(plans: Mapping[int, Plan], share_weights: bool) -> list[dict[int, Plan]]:
    """Return the plans, by position, in the groups that are compiled together."""
    groups: list[dict[int, Plan]] = []
    for position, plan in plans.items():
        alike = [group for group in groups if _compile_alike(plan, next(iter(group.values())))] if share_weights else []
        if alike and plan.target["shares_weights"]:
            alike[0][position] = plan
        else:
            groups.append({position: plan})
    return groups


def _compile_alike(plan: Plan, other: Plan) -> bool:
    of_one_model = ("dims", "shapes", "cpu")
    same_toolchain = plan.build.toolchain == other.build.toolchain
    return same_toolchain and plan.resolved_spec(*of_one_model) == other.resolved_spec(*of_one_model)


def _check_budget(budget: Budget, target: Target) -> None:
    if not vendor_for(target["provider"]).budget_route(target):
        able = " or ".join(each.budget_routes_hint for each in VENDORS if each.budget_routes_hint)
        needs = f"A memory_budget needs the graph cut into partitions, which only {able} can do"
        detail = f"{needs}, and {target['name']} is built by its provider here. Leave the budget out."
        raise Problem("cannot_partition", detail)
    budget.require_room()


def _check_provider_options(options: dict[str, str], target: Target) -> None:
    allowed = target["allowed_options"]
    for name, value in options.items():
        if name not in allowed:
            detail = f"A request may not set the option {name!r} of {target['name']}. Allowed: {listing(allowed)}."
            raise Problem("option_not_allowed", detail)
        if not re.fullmatch(allowed[name], value):
            raise Problem("option_not_allowed", f"The option {name!r} must match {allowed[name]}; {value!r} does not.")
